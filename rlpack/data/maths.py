"""Whether two answers have the same value, as math-verify decides it in a process of its own.

A model's answer can keep SymPy busy for ever, and math-verify's own time limits need SIGALRM and
the main thread. A separate process needs neither, and can be lost without harm to the run.
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from rlpack.data.answers import plain_number
from rlpack.errors import RewardError

WORKER_SCRIPT = Path(__file__).with_name("maths_worker.py")
# The LaTeX parser's time grows steeply with these, and no real answer comes near.
MAX_NESTING = 8
MAX_BRACKETS = 60


def same_value(reference: str, answer: str) -> bool:
    """Compare two answers in LaTeX or plain notation. One too costly to work out is wrong.

    Raises:
        RewardError: The checker's process cannot start.
    """
    if answer == reference:
        return True
    # Exactly, since math-verify rounds to six places. "25%" answers "what percentage?" with 25.
    expected = plain_number(reference)
    given = plain_number(answer.removesuffix("%").removesuffix("\\").rstrip())
    if expected is not None and given is not None:
        if given == expected:
            return True
        if not answer.endswith("%"):
            return False
    if _is_too_tangled(answer):
        return False
    return _checker.ask(_without_separators(reference), _without_separators(answer))


def _without_separators(answer: str) -> str:
    number = plain_number(answer)
    return answer if number is None else f"{number:f}"


def _is_too_tangled(answer: str) -> bool:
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
