"""From an example to the tokens that the model sees, with the chat template applied once."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import jinja2
import numpy as np

from rlpack.data.clock import stopped_clock
from rlpack.data.examples import Example
from rlpack.data.messages import Message
from rlpack.errors import DataError

PLACEHOLDER = "RLPACKPLACEHOLDER"
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # such as <|im_start|> and [INST]


@dataclass(frozen=True)
class _Frame:
    """The text that a template puts around one user's turn.

    Attributes:
        opening: All before the user's words.
        closing: What ends the user's turn.
        reply: What then begins the assistant's turn.
    """

    opening: str = ""
    closing: str = ""
    reply: str = ""

    def surrounds(self, text: str) -> bool:
        """Whether the text has been through the template. Mentioning a marker is not enough."""
        ending = (self.closing + self.reply).strip()
        if ending and text.rstrip().endswith(ending):
            return True
        opens = text.lstrip().startswith(tuple(MARKER.findall(self.opening)))
        return opens and any(marker in text for marker in MARKER.findall(ending)[:1])


class Template:
    """A tokenizer's chat template, with its clock stopped.

    Args:
        tokenizer: A transformers tokenizer. It may have no chat template.
        now: The moment that the template's `strftime_now` shows. By default, the present.
        arguments: Variables for the template, such as `enable_thinking`.
    """

    def __init__(
        self,
        tokenizer: Any,
        now: datetime | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.arguments = arguments or {}
        self.now = now or datetime.now()

    def encode(self, examples: Sequence[Example]) -> list[list[int]]:
        """Return each prompt's token ids, up to where the response begins.

        Raises:
            DataError: The template refuses a prompt, or there are messages and no template.
        """
        if not self.tokenizer.chat_template:
            return [self._encode_plain(example) for example in examples]
        return [self._encode_chat(example) for example in examples]

    def render(self, example: Example, messages: list[Message], *, open_reply: bool) -> str:
        """Apply the template to messages, with the example's system prompt and tools.

        Args:
            example: The row that the messages belong to.
            messages: The chat. A system message of its own wins over the example's.
            open_reply: Whether to begin the assistant's turn at the end.

        Raises:
            DataError: The template refuses the messages, or there is no template.
        """
        return self._apply_for(example, messages, open_reply, tokenize=False)

    def tokens_of(self, rendered: str) -> np.ndarray:
        """The int32 ids of text that has been through the template."""
        return np.array(self.tokenizer(rendered, add_special_tokens=False).input_ids, np.int32)

    def _apply_for(
        self, example: Example, messages: list[Message], open_reply: bool, tokenize: bool
    ) -> Any:
        if not self.tokenizer.chat_template:
            raise _needs_template(example)
        if example.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": example.system}, *messages]
        try:
            return self._apply(messages, example.tools, open_reply, tokenize)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise DataError(
                f"{example.row.where}: the model's chat template refuses this prompt: {error}"
            ) from error

    def _apply(
        self, messages: list[Message], tools: Any, open_reply: bool, tokenize: bool = False
    ) -> Any:
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            add_generation_prompt=open_reply,
            tokenize=tokenize,
            return_dict=False,
            **self.arguments,
            **stopped_clock(self.tokenizer, self.now, tools),
        )

    def _encode_plain(self, example: Example) -> list[int]:
        if not isinstance(example.prompt, str):
            raise _needs_template(example)
        text = f"{example.system}\n\n{example.prompt}" if example.system else example.prompt
        ids = self.tokenizer(text).input_ids
        if ids[:2] == [self.tokenizer.bos_token_id] * 2:  # the text had its own
            return ids[1:]
        return ids

    def _encode_chat(self, example: Example) -> list[int]:
        messages = as_messages(example)
        first = messages[0]
        is_one_turn = len(messages) == 1 and first["role"] == "user"
        if is_one_turn and self._frame.surrounds(first["content"]):
            text = self._complete(first["content"], example.row.where)
            return self.tokenizer(text, add_special_tokens=False).input_ids
        return self._apply_for(example, messages, open_reply=True, tokenize=True)

    @functools.cached_property
    def _frame(self) -> _Frame:
        turn = [{"role": "user", "content": PLACEHOLDER}]
        try:
            closed = self._apply(turn, tools=None, open_reply=False)
            opened = self._apply(turn, tools=None, open_reply=True)
        except jinja2.TemplateError:  # it demands more than one turn, such as a system prompt
            return _Frame()
        opening, _, ending = opened.partition(PLACEHOLDER)
        closing = closed.partition(PLACEHOLDER)[2]
        if not ending.startswith(closing):  # it ends a finished chat in a way of its own
            return _Frame(opening, reply=ending)
        return _Frame(opening, closing, ending.removeprefix(closing))

    def _complete(self, text: str, where: str) -> str:
        """Give templated text the ends that it may have lost: the BOS, and the reply's start."""
        frame = self._frame
        bos = self.tokenizer.bos_token
        text = text.lstrip()
        if bos and frame.opening.startswith(bos) and not text.startswith(bos):
            text = bos + text

        # A CSV cell loses the line break at its end.
        trimmed = text.rstrip()
        ending = frame.closing + frame.reply
        if trimmed.endswith(ending.rstrip()):
            return trimmed.removesuffix(ending.rstrip()) + ending

        turn_ends = [end for end in (frame.closing.strip(), self.tokenizer.eos_token) if end]
        last_end = next((end for end in turn_ends if trimmed.endswith(end)), None)
        if last_end is None:  # the author has begun the assistant's turn
            return text
        body = trimmed.removesuffix(last_end)
        last_turn = body.rpartition(turn_ends[0])[2]
        if last_turn.lstrip().startswith(frame.reply.strip().partition("\n")[0]):
            raise DataError(
                f"{where}: the prompt ends with the assistant's turn, "
                "which would give the answer away"
            )
        return body + ending


def as_messages(example: Example) -> list[Message]:
    """Return the prompt as a chat, in which plain text is the user's turn."""
    if isinstance(example.prompt, str):
        return [{"role": "user", "content": example.prompt}]
    return example.prompt


def _needs_template(example: Example) -> DataError:
    return DataError(
        f"{example.row.where}: the data holds chat messages, "
        "but the model's tokenizer has no chat template"
    )
