"""The tokens of an episode. What the model wrote is never tokenised again.

While the chat template only appends, an episode is one sample that grows. Where the template
rewrites what came before, as Qwen3's does to earlier thinking, the next turn starts a new sample.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rlpack.data.examples import Example
from rlpack.data.messages import Message
from rlpack.data.prompts import decode_response
from rlpack.data.templates import Template, as_messages
from rlpack.rollout.engine import Sample


class Passage(NamedTuple):
    """Tokens that the model was shown, and then those that it wrote."""

    shown: np.ndarray
    written: Sample


@dataclass(eq=False)
class Conversation:
    """One episode so far.

    Attributes:
        example: Its prompt, system prompt and tools.
        prompt: All the tokens that the model is to continue now.
        samples: What to train on: the passages of each sequence that the model saw.
        turns: The messages after the prompt.
        rewards: By name, once it is over.
        is_cut_short: Whether a limit ended it.
    """

    example: Example
    prompt: np.ndarray
    samples: list[list[Passage]] = field(default_factory=list)
    turns: list[Message] = field(default_factory=list)
    rewards: dict[str, float] = field(default_factory=dict)
    is_cut_short: bool = False
    _continued: int = 0
    """The leading tokens of `prompt` that the last sample already holds."""
    _prompt_text: str | None = None

    @property
    def responses(self) -> list[Sample]:
        return [passage.written for sample in self.samples for passage in sample]

    @property
    def last_response(self) -> str:
        return next(turn["content"] for turn in reversed(self.turns) if turn["role"] == "assistant")

    def add_response(self, sample: Sample, template: Template, stop: tuple[int, ...]) -> None:
        """Record what the model wrote after `prompt`."""
        if not self._continued:
            self.samples.append([])
        self.samples[-1].append(Passage(self.prompt[self._continued :], sample))
        text = decode_response(template.tokenizer, sample.tokens, stop)
        self.turns.append({"role": "assistant", "content": text})
        self.is_cut_short = sample.is_truncated

    def add_reply(self, messages: list[Message], template: Template, stop: tuple[int, ...]) -> None:
        """Make `prompt` that of the next turn.

        Raises:
            DataError: The chat template refuses the messages.
        """
        opening = as_messages(self.example)
        if self._prompt_text is None:
            self._prompt_text = template.render(self.example, opening, open_reply=True)
        so_far = self._prompt_text + self.last_response
        self.turns += messages
        self._prompt_text = template.render(self.example, opening + self.turns, open_reply=True)
        if not self._prompt_text.startswith(so_far):
            self.prompt = template.tokens_of(self._prompt_text)
            self._continued = 0
            return

        written = self.samples[-1][-1].written.tokens
        added = self._prompt_text.removeprefix(so_far)
        if written[-1] in stop:  # the model has closed its turn itself
            added = added.removeprefix(template.tokenizer.decode(written[-1:]))
        self._continued = len(self.prompt) + len(written)
        parts = [self.prompt, written, template.tokens_of(added)]
        self.prompt = np.concatenate(parts).astype(np.int32)
