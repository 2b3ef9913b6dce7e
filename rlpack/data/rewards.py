"""Finding a reward function, and calling it so that no failure goes unnoticed."""

import inspect
import math
from collections.abc import Callable, Sequence
from types import ModuleType

from rlpack.data import graders
from rlpack.data.deadline import Expired, deadline
from rlpack.data.examples import Example
from rlpack.data.fingerprint import fingerprint
from rlpack.data.graders import exact, gsm8k
from rlpack.data.user_code import load_named
from rlpack.errors import RewardError

__all__ = ["Reward", "exact", "gsm8k"]

BUILT_IN_FUNCTIONS = {"gsm8k": gsm8k, "exact": exact}
FILE_MODULE_NAME = "rlpack_reward"


class Reward:
    """A function `(prompt, response, answer) -> number`, whose every result is checked.

    Args:
        function: `gsm8k`, `exact`, `file.py:name`, `module:name`, or the function itself.
        timeout_seconds: The longest that one call may take, on the main thread.

    Attributes:
        wants_row: Whether the function has a parameter `row`, which gets all the columns.

    Raises:
        SettingError: The function cannot be loaded.
    """

    def __init__(self, function: str | Callable[..., float], timeout_seconds: float = 3600) -> None:
        self.timeout_seconds = timeout_seconds
        self._module: ModuleType | None = None
        self.function: Callable[..., float]
        if not isinstance(function, str):
            self.function = function
        elif function in BUILT_IN_FUNCTIONS:
            self.function = BUILT_IN_FUNCTIONS[function]
        else:
            setting = f"reward.function={function}"
            self._module, self.function = load_named(setting, function, FILE_MODULE_NAME)
        self.wants_row = "row" in inspect.signature(self.function).parameters

    def check(self, examples: Sequence[Example]) -> None:
        """Raise a `DataError` for the first example on which a built-in function could not pay."""
        if self.function not in BUILT_IN_FUNCTIONS.values():
            return
        for example in examples:
            graders.check_has_answer(example)
            if self.function is gsm8k:
                graders.check_is_maths(example)

    def fingerprint(self) -> str:
        """Return a digest of the function's file and of the user's own modules that it imports.

        Comments, docstrings and layout do not count. It is a constant for rlpack's own functions.
        """
        return fingerprint(self.function, self._module)

    def __call__(self, example: Example, response: str) -> float:
        """Return the reward for a response to the example.

        Raises:
            RewardError: The function raised, took too long, or returned no finite number.
        """
        keywords = {"row": example.row.values} if self.wants_row else {}
        try:
            with deadline(self.timeout_seconds):
                result = self.function(example.prompt, response, example.answer, **keywords)
        except Expired:
            limit = f"{self.timeout_seconds:g} s (trainer.timeout_seconds)"
            raise _failure(f"took over {limit}", example, response) from None
        except (Exception, SystemExit) as error:  # code that a model wrote may call exit()
            raise _failure(f"raised {error!r}", example, response) from error
        try:
            reward = float(result)
        except Exception as error:
            raise _failure(f"returned {result!r:.200}", example, response) from error
        if not math.isfinite(reward):
            raise _failure(f"returned {reward}", example, response)
        return reward


def _failure(what: str, example: Example, response: str) -> RewardError:
    return RewardError(
        f"the reward function {what} on {example.row.where}\n"
        f"  prompt: {example.prompt!r}\n"
        f"  response: {response!r}"
    )
