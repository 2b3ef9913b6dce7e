"""What a user writes to train on episodes of several turns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from rlpack.data.messages import Message, Prompt


class Environment(ABC):
    """One episode. A run makes an instance for each, and runs many at a time, on threads.

    Any method may be `async`.
    """

    tools: ClassVar[Sequence[Mapping[str, Any]]] = ()
    """JSON schemas, which the chat template offers to the model."""

    def open(self, prompt: Prompt, answer: Any, row: Mapping[str, Any]) -> Prompt | None:
        """Begin the episode. Unless it is overridden, this keeps the answer as `self.answer`.

        Args:
            prompt: The data's: text, or chat messages.
            answer: The data's, or None if it has no such column.
            row: Every column.

        Returns:
            What the model sees first, or None for `prompt`.
        """
        self.answer = answer
        return None

    @abstractmethod
    def reply(self, response: str) -> str | list[Message] | None:
        """Answer one of the model's turns. It is not called for a turn that was cut off.

        Args:
            response: All that the model wrote but its stop token.

        Returns:
            The next messages, or None to end the episode. Text is one message, from a tool if
            the chat has tools and otherwise from the user.
        """

    @abstractmethod
    def reward(self, response: str) -> float:
        """The whole episode's reward, given the model's last turn. It is called once."""

    def close(self) -> None:  # noqa: B027 (most environments hold nothing)
        """Let go of whatever `open` took. It is called after a failure too."""
