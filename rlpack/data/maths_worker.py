"""The process that runs math-verify for `rlpack.data.maths`.

It reads lines of JSON `[reference, answer]`, writes `True` or `False` for each, and ends with its
input. Its limits count processor time, so that a busy machine gives the same rewards.
"""

import contextlib
import json
import logging
import re
import signal
import sys
import warnings
from typing import Any

import math_verify
import sympy

SECONDS_TO_GIVE_UP = 2
SECONDS_TO_DIE = 4  # for a computation inside C, which no handler can interrupt
MAX_EXPONENT = 10_000
LARGEST = sympy.Float(10) ** MAX_EXPONENT
# math-verify rounds decimals to six places, which makes all numbers below this the same.
TINY = 1e-4
TINY_RELATIVE_TOLERANCE = 1e-5
UNIT_EXPONENT = re.compile(r"\^\{?-?\d\}?\}?$")  # as in cm^2
WORK_LEFT_UNDONE = (sympy.Sum, sympy.Product, sympy.Integral, sympy.Limit)


class _OutOfTime(BaseException):
    """Not an `Exception`, which math-verify would catch and then try another way."""


def _give_up(*_: Any) -> None:
    raise _OutOfTime


def _parse(latex: str) -> list[Any]:
    """Return the expression, if there is one, and its normalised text."""
    return math_verify.parse(
        rf"$\boxed{{{latex}}}$",
        [math_verify.LatexExtractionConfig(boxed_match_priority=0)],
        extraction_mode="first_match",  # never a part, when the whole cannot be read
        parsing_timeout=None,
    )


def _size(expression: Any) -> Any:
    """Return a number's approximate absolute value, or None for anything else."""
    if not isinstance(expression, sympy.Expr) or not expression.is_number:
        return None
    size = abs(expression.evalf())
    return size if size.is_Number and size.is_finite else None


def _is_too_large(expression: Any) -> bool:
    """Estimate from the leaves up, so that a tower of powers is left at its first large storey."""
    if isinstance(expression, sympy.MatrixBase):
        return any(map(_is_too_large, expression))
    if not isinstance(expression, sympy.Basic):
        return False
    if any(map(_is_too_large, expression.args)):
        return True
    if isinstance(expression, sympy.Pow) and (_size(expression.exp) or 0) > MAX_EXPONENT:
        return True
    return bool((_size(expression) or 0) > LARGEST)


def _are_tiny_and_differ(expected: Any, given: Any) -> bool:
    sizes = [_size(expected), _size(given)]
    if None in sizes or max(sizes) >= TINY:
        return False
    if not expected.has(sympy.Float) and not given.has(sympy.Float):  # compared exactly anyway
        return False
    difference = abs(expected.evalf() - given.evalf())
    return bool(difference > TINY_RELATIVE_TOLERANCE * max(sizes))


def _lost_a_number(answer: str, normalised: str) -> bool:
    """math-verify takes all from the first word on for a unit, even in "2 cats and 3 dogs"."""
    digits_given = sum(map(str.isdecimal, UNIT_EXPONENT.sub("", answer)))
    return sum(map(str.isdecimal, normalised)) < digits_given


def _is_unfinished(expected: Any, given: Any) -> bool:
    """Whether a number was asked for, and the answer is a sum to do or still has variables."""
    if not isinstance(expected, sympy.Expr) or not isinstance(given, sympy.Expr):
        return False
    if expected.free_symbols or expected.has(*WORK_LEFT_UNDONE):
        return False
    return bool(given.free_symbols) or given.has(*WORK_LEFT_UNDONE)


def _is_right(reference: str, answer: str) -> bool:
    expected = _parse(reference)
    given = _parse(answer)
    if not expected or not given:
        return False
    if _lost_a_number(answer, given[-1]) or _is_unfinished(expected[0], given[0]):
        return False
    if _is_too_large(expected[0]) or _is_too_large(given[0]):
        return expected[-1] == given[-1]
    if _are_tiny_and_differ(expected[0], given[0]):
        return False
    return math_verify.verify(expected, given, timeout_seconds=None)


def _is_right_in_time(reference: str, answer: str) -> bool:
    signal.setitimer(signal.ITIMER_PROF, SECONDS_TO_DIE)  # unhandled, its signal ends the process
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS_TO_GIVE_UP)
        return _is_right(reference, answer)
    except (_OutOfTime, Exception):  # SymPy raises many types on nonsense
        return False
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGVTALRM, _give_up)
    # Schedulers send this to every process of a job, whose step must still get its rewards.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # The first comparison builds the parser's tables, which should count against no answer.
    if not _is_right(r"\frac{1}{\sqrt{4}}", "2^{-1}"):
        sys.exit("math-verify cannot read LaTeX; its antlr4 extra must match the installed runtime")
    print("ready", flush=True)
    for line in sys.stdin:
        with contextlib.redirect_stdout(sys.stderr):
            verdict = _is_right_in_time(*json.loads(line))
        print(verdict, flush=True)


if __name__ == "__main__":
    main()
