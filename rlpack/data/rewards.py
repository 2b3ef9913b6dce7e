"""Reward functions: (prompt, response, answer) -> a number."""

import contextlib
import importlib.util
import inspect
import math
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from rlpack.data.prompts import Example, Prompt

NUMBER = r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
FRACTION = r"\d+/\d+|\\[dt]?frac\{.*?\}\{.*?\}"  # neither of whose parts is an answer
MARK = r"####(?=[\s*]*-?\$?\.?\d)(?![\s*]*\d+[.)] +\**[A-Z])"  # before a number, but not in a Markdown heading


def _decimal(text: str) -> Decimal:
    return Decimal(text.replace(",", "").replace("$", ""))


def _reference_number(answer: Any) -> Decimal | None:
    """The whole of what follows the last `####` or `A:`, so that 3/4 is not read as 4."""
    text = re.split(r"####|\nA:", str(answer))[-1].strip()
    return _decimal(text) if re.fullmatch(rf"{NUMBER}(?:[eE][-+]?\d{{1,3}})?", text) else None


def gsm8k(prompt: Prompt, response: str, answer: Any) -> float:
    """1 if the final number is right: the one after the last `####` or in the last box, else the last of all."""
    text = re.sub(r"\{,\}|,\\!", ",", response)  # LaTeX's thousands separators
    marks = re.split(rf"{MARK}|\\boxed\{{", text)
    found = list(re.finditer(rf"{FRACTION}|({NUMBER})", marks[-1]))
    number = found[0 if len(marks) > 1 else -1][1] if found else None
    return float(number is not None and _decimal(number) == _reference_number(answer))


def exact(prompt: Prompt, response: str, answer: Any) -> float:
    """1 if the response is the answer, outer white space aside."""
    return float(response.strip() == str(answer).strip())


class Reward:
    """A named function, whose every result is checked. If it has a parameter `row`, it gets all the columns too."""

    def __init__(self, function: str | Callable[..., float], timeout_seconds: float = 3600) -> None:
        self.timeout_seconds = timeout_seconds
        self.function = _find(function) if isinstance(function, str) else function
        self.wants_row = "row" in inspect.signature(self.function).parameters

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse data on which a built-in function could never pay."""
        for example in examples if self.function in (gsm8k, exact) else ():
            if example.answer is None or example.answer == "":
                raise ValueError(
                    f"{example.row.where}: no answer; set data.answer_column or your own reward.function"
                )
            if self.function is gsm8k and _reference_number(example.answer) is None:
                found = str(example.answer)[-60:]
                raise ValueError(
                    f"{example.row.where}: the answer {found!r} is not a number; set reward.function"
                )

    def __call__(self, example: Example, response: str) -> float:
        sample = f"{example.row.where}\n  prompt: {example.prompt!r}\n  response: {response!r}"
        row = {"row": example.row.values} if self.wants_row else {}
        try:
            with _deadline(self.timeout_seconds):
                reward = float(self.function(example.prompt, response, example.answer, **row))
        except _Stuck:
            limit = f"{self.timeout_seconds:g} s (trainer.timeout_seconds)"
            raise ValueError(f"the reward function took over {limit} on {sample}") from None
        except Exception as error:
            raise ValueError(f"the reward function raised {error!r} on {sample}") from error
        if not math.isfinite(reward):
            raise ValueError(f"the reward function returned {reward} on {sample}")
        return reward


class _Stuck(BaseException):
    """Not an Exception, which reward functions often catch."""


@contextlib.contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return

    def expire(*_: Any) -> None:
        raise _Stuck

    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _import_file(path: Path) -> Any:
    """As a module that pickle can find, for a reward function that uses a process pool."""
    spec: Any = importlib.util.spec_from_file_location("rlpack_reward", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _find(name: str) -> Callable[..., float]:
    if name in (built_in := {"gsm8k": gsm8k, "exact": exact}):
        return built_in[name]
    source, _, attribute = name.rpartition(":")
    if not source:
        raise ValueError(f"reward.function={name} is not gsm8k, exact, file.py:name or module:name")
    is_file = source.endswith(".py")
    sys.path.append(str((Path(source).expanduser().parent if is_file else Path()).resolve()))
    try:
        names = vars(
            _import_file(Path(source).expanduser()) if is_file else importlib.import_module(source)
        )
    except Exception as error:
        raise ValueError(f"reward.function={name}: loading {source} raised {error!r}") from error
    if not callable(names.get(attribute)):
        raise ValueError(f"reward.function={name}: {source} has no function {attribute}")
    return names[attribute]
