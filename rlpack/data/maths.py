"""Whether two answers have the same value, as math-verify decides it in a process of its own.

A model's answer can keep SymPy busy for ever, and math-verify's own time limits need SIGALRM and
the main thread. A separate process needs neither, and can be lost without harm to the run.
"""

import atexit
import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from decimal import Decimal
from pathlib import Path

from rlpack.data.answers import plain_number
from rlpack.errors import RewardError

WORKER_SCRIPT = Path(__file__).with_name("maths_worker.py")
# The LaTeX parser's time grows steeply with these, and no real answer comes near.
MAX_NESTING = 8
MAX_BRACKETS = 60
MAX_POWERS_AND_BARS = 20
# The parser works these out as it reads, before their size can be estimated.
HUGE_WHILE_PARSED = re.compile(r"\d[eE][-+]?\d{4}|(?:binom|gcd|lcm).*(?:\d{6}|\^|!)")

PERCENT_SIGN = re.compile(r" ?\\?%$")
GROUPED_DIGITS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
# math-verify would add them, as it does the parts of 2 1/2.
ADJACENT_NUMBERS = re.compile(r"(?<![\w^.])(?<!frac )[\d.]++ \d++(?! ?/)")


def same_value(reference: str, answer: str) -> bool:
    """Compare two answers in LaTeX or plain notation. One too costly to work out is wrong.

    Raises:
        RewardError: The checker's process cannot start.
    """
    if answer == reference:
        return True
    # Two plain numbers need no algebra, and math-verify would round them to six places.
    expected = _readings(reference)
    given = _readings(answer)
    if expected and given:
        if reference.endswith("%") and answer.endswith("%"):
            return expected == given
        return not expected.isdisjoint(given)
    if _is_too_tangled(answer) or ADJACENT_NUMBERS.search(_for_checker(answer)):
        return False
    return _checker.ask(_for_checker(reference), _for_checker(answer))


def _readings(answer: str) -> set[Decimal]:
    """Return a plain number's value. 25% has two: it is 0.25, and answers "what percentage?"."""
    digits = PERCENT_SIGN.sub("", answer)
    number = plain_number(digits)
    if number is None:
        return set()
    return {number} if digits == answer else {number, number / 100}


def _for_checker(answer: str) -> str:
    """Write numbers out: math-verify takes the e of 1e3 for Euler's, and 1,000 + 1 for a list."""
    number = plain_number(answer)
    if number is not None:
        return f"{number:f}"
    if any(bracket in answer for bracket in ("(", "[", r"\{")):  # (1,000) may be a pair
        return answer
    return GROUPED_DIGITS.sub(lambda digits: digits[0].replace(",", ""), answer)


def _is_too_tangled(answer: str) -> bool:
    if HUGE_WHILE_PARSED.search(answer):
        return True
    if answer.count("^") + answer.count("|") > MAX_POWERS_AND_BARS:
        return True
    depth = 0
    brackets = 0
    for character in answer:
        if character in "{([":
            depth += 1
            brackets += 1
        elif character in "})]":
            depth = max(depth - 1, 0)
        if depth > MAX_NESTING or brackets > MAX_BRACKETS:
            return True
    return False


class _Checker:
    """The worker process, started at the first question and again after it has died."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Begin with no worker. A forked process must not share its parent's."""
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[str] | None = None

    def ask(self, reference: str, answer: str) -> bool:
        with self._lock:
            verdict = ""
            try:
                verdict = self._exchange(json.dumps([reference, answer]))
            finally:
                # It died, or we were interrupted and its reply would answer the next question.
                if not verdict:
                    self.stop()
            return verdict == "True"

    def stop(self) -> None:
        worker = self._worker
        self._worker = None
        if worker is not None:
            with contextlib.suppress(BrokenPipeError), worker:
                worker.kill()

    def _exchange(self, question: str) -> str:
        if self._worker is None or self._worker.poll() is not None:
            self._start()
        assert self._worker and self._worker.stdin and self._worker.stdout
        print(question, file=self._worker.stdin, flush=True)
        return self._worker.stdout.readline().strip()

    def _start(self) -> None:
        self.stop()
        self._worker = subprocess.Popen(
            [sys.executable, "-P", str(WORKER_SCRIPT)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C lets a step finish, which takes its rewards
        )
        assert self._worker.stdout
        if not self._worker.stdout.readline():
            raise RewardError("the maths checker could not start; its error is shown above")


_checker = _Checker()
atexit.register(_checker.stop)
os.register_at_fork(after_in_child=_checker.forget)
