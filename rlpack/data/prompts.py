"""Prompts as tokens, dealt in an order that depends on the seed and the position alone."""

import functools
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from rlpack.data.examples import Example, read_examples, split_holdout
from rlpack.data.messages import Prompt
from rlpack.data.templates import Template
from rlpack.errors import DataError

__all__ = ["Example", "Prompt", "Prompts", "decode_response", "read_examples", "split_holdout"]

# Token ids take ten times the memory as Python lists, so only this many are held that way.
EXAMPLES_ENCODED_AT_ONCE = 4096

log = logging.getLogger("rlpack")


class Prompts:
    """Tokenised examples. Overlong ones are reported and left out, never cut.

    Args:
        examples: What to tokenise. It may be empty.
        tokenizer: The model's transformers tokenizer.
        max_tokens: The most tokens that a prompt may have, with its template.
        now: The moment that a chat template's clock shows. By default, the present.
        arguments: Variables for the chat template.

    Attributes:
        template: The chat template.
        items: Each example that fits, with its `[prompt length]` int32 token ids.

    Raises:
        DataError: A prompt cannot be tokenised, or every prompt is overlong.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        tokenizer: Any,
        max_tokens: int,
        now: datetime | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self.items: list[tuple[Example, np.ndarray]] = []
        self.template = Template(tokenizer, now, arguments)
        overlong = []
        for start in range(0, len(examples), EXAMPLES_ENCODED_AT_ONCE):
            part = examples[start : start + EXAMPLES_ENCODED_AT_ONCE]
            for example, ids in zip(part, self.template.encode(part), strict=True):
                if not ids:
                    raise DataError(f"{example.row.where}: the prompt gives no tokens")
                if len(ids) > max_tokens:
                    overlong.append(f"{example.row.where} has {len(ids)}")
                else:
                    self.items.append((example, np.array(ids, np.int32)))
        if overlong:
            message = (
                f"{len(overlong)} of {len(examples)} prompts exceed "
                f"data.max_prompt_tokens={max_tokens} and are left out; {overlong[0]}"
            )
            if not self.items:
                raise DataError(message)
            log.warning(message)

    def deal(self, seed: int, position: int, count: int) -> list[tuple[Example, np.ndarray]]:
        """Take items from an endless stream that is shuffled anew for each epoch.

        Args:
            seed: Chooses the stream.
            position: The number of items dealt before these.
            count: The number to deal.
        """
        dealt = []
        for place in range(position, position + count):
            epoch, place_in_epoch = divmod(place, len(self.items))
            order = _shuffled(seed, epoch, len(self.items))
            dealt.append(self.items[order[place_in_epoch]])
        return dealt


@functools.lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def decode_response(tokenizer: Any, tokens: Iterable[Any], stop: Collection[int]) -> str:
    """Return the text that a reward function sees: all but the stop token and padding.

    Args:
        tokenizer: The model's transformers tokenizer.
        tokens: `[response length]` token ids, as a list, an array or a tensor.
        stop: The ids that end a response.
    """
    kept = []
    for token in map(int, tokens):
        if token in stop:
            break
        if token != tokenizer.pad_token_id:
            kept.append(token)
    # Rewards for a format look for special tokens such as <think>.
    return tokenizer.decode(kept, skip_special_tokens=False, clean_up_tokenization_spaces=False)
