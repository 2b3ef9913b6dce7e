"""Finding reward functions, and calling them so that no failure goes unnoticed."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Sequence
from functools import partial
from math import isfinite
from types import ModuleType
from typing import Any, NamedTuple

from rlpack.data import graders
from rlpack.data.calls import BadResult, CallFailed, Limits, call_all
from rlpack.data.examples import Example
from rlpack.data.fingerprint import fingerprint
from rlpack.data.graders import exact, gsm8k, math
from rlpack.data.main_thread import call_in_turn, noticing_signals
from rlpack.data.user_code import load_named
from rlpack.errors import RewardError

__all__ = ["Response", "Reward", "exact", "gsm8k", "math"]

log = logging.getLogger("rlpack")

BUILT_IN_FUNCTIONS = {"gsm8k": gsm8k, "math": math, "exact": exact}
FILE_MODULE_NAME = "rlpack_reward"


class Response(NamedTuple):
    """What is to be rewarded."""

    example: Example
    text: str
    tokens: Sequence[int] = ()


class Reward:
    """A function, plain or async, whose every result is checked.

    It is `(prompt, response, answer) -> number`, or as in TRL, `(completions, **columns) -> list`.

    Args:
        function: `gsm8k`, `math`, `exact`, `file.py:name`, `module:name`, or the function itself.
        limits: How it is called.
        number: Its place among a run's functions.

    Attributes:
        name: What it is logged as.
        wants_row: Whether the function gets all the columns.

    Raises:
        SettingError: The function cannot be loaded.
    """

    def __init__(
        self, function: str | Callable[..., Any], limits: Limits = Limits(), number: int = 0
    ) -> None:
        self._limits = limits
        self._module: ModuleType | None = None
        self.function: Callable[..., Any]
        if not isinstance(function, str):
            self.function = function
        elif function in BUILT_IN_FUNCTIONS:
            self.function = BUILT_IN_FUNCTIONS[function]
        else:
            setting = f"reward.function={function}"
            module_name = FILE_MODULE_NAME + (f"_{number}" if number else "")
            self._module, self.function = load_named(setting, function, module_name)
        self.name = function.rpartition(":")[2] if isinstance(function, str) else function.__name__
        self._parameters = inspect.signature(self.function).parameters
        self._is_batched = "completions" in self._parameters
        self.wants_row = self._is_batched or "row" in self._parameters
        self._call: Callable[..., list[Any]] = self._call_on_threads

    def check(self, examples: Sequence[Example]) -> None:
        """Raise a `DataError` for the first example on which a built-in function could not pay."""
        if self.function not in BUILT_IN_FUNCTIONS.values():
            return
        for example in examples:
            graders.check_has_answer(example)
            if self.function is gsm8k or (
                self.function is math and graders.is_maths(example.answer)
            ):
                graders.check_is_maths(example)

    def fingerprint(self) -> str:
        """Return a digest of the function's file and of the user's own modules that it imports.

        Comments, docstrings and layout do not count. It is a constant for rlpack's own functions.
        """
        return fingerprint(self.function, self._module)

    def __call__(self, example: Example, response: str) -> float:
        """The reward for one response. See `of_all`."""
        return self.of_all([Response(example, response)])[0]

    def of_all(self, responses: Sequence[Response]) -> list[float]:
        """The reward for each response.

        Raises:
            RewardError: The function raised, took too long or returned no finite number, each time.
        """
        try:
            if self._is_batched:
                batch = partial(self.function, **self._trl_arguments(responses))
                return self._call([batch], self._limits, partial(_as_rewards, len(responses)))[0]
            calls = [self._call_for(response) for response in responses]
            return self._call(calls, self._limits, as_reward)
        except CallFailed as failure:
            example, text, _ = responses[failure.number]
            place = "a batch that begins with " if self._is_batched else ""
            raise RewardError(
                f"the reward function {self.name} {failure.what} on {place}{example.row.where}\n"
                f"  prompt: {example.prompt!r}\n"
                f"  response: {text!r}"
            ) from failure.__cause__

    def _call_for(self, response: Response) -> Callable[[], Any]:
        example = response.example
        keywords = {"row": example.row.values} if self.wants_row else {}
        return partial(self.function, example.prompt, response.text, example.answer, **keywords)

    def _trl_arguments(self, responses: Sequence[Response]) -> dict[str, list[Any]]:
        rows = [response.example.row.values for response in responses]
        columns = dict.fromkeys(name for row in rows for name in row)
        arguments = {name: [row.get(name) for row in rows] for name in columns if name != "prompt"}
        arguments.setdefault("answer", [response.example.answer for response in responses])
        arguments["prompts"] = [response.example.prompt for response in responses]
        arguments["completions"] = [_trl_completion(response) for response in responses]
        arguments["completion_ids"] = [list(map(int, response.tokens)) for response in responses]
        kinds = [parameter.kind for parameter in self._parameters.values()]
        if inspect.Parameter.VAR_KEYWORD in kinds:
            return arguments
        return {name: values for name, values in arguments.items() if name in self._parameters}

    def _call_on_threads(self, *arguments: Any) -> list[Any]:
        with noticing_signals() as uses_signals:
            try:
                results = call_all(*arguments)
            except CallFailed:
                if not uses_signals.is_set():
                    raise
        if not uses_signals.is_set():
            return results
        log.warning(f"\nthe reward function {self.name} uses signals, so its calls take turns")
        self._call = call_in_turn
        return call_in_turn(*arguments)


def as_reward(result: Any) -> float:
    """The result as a finite number. Raises `BadResult` for anything else."""
    with contextlib.suppress(Exception):
        if isfinite(float(result)):
            return float(result)
    raise BadResult(f"returned {result!r:.200}")


def _as_rewards(count: int, results: Any) -> list[float]:
    if not hasattr(results, "__len__") or len(results) != count:
        raise BadResult(f"returned {results!r:.200} for {count} completions")
    # In TRL, None says that a function does not apply to a sample.
    return [0.0 if result is None else as_reward(result) for result in results]


def _trl_completion(response: Response) -> Any:
    if isinstance(response.example.prompt, str):
        return response.text
    return [{"role": "assistant", "content": response.text}]
