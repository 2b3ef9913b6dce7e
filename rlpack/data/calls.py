"""Call a user's functions many at a time, with a deadline and retries, and without signals.

Each call has a thread. One that is past its deadline cannot be stopped, so it is left behind.
"""

import asyncio
import functools
import inspect
import queue
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

FIRST_PAUSE_SECONDS = 0.25
"""Before a retry. It doubles with each."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How calls are made."""

    concurrency: int = 64
    seconds: float = 3600
    """For one attempt."""
    retries: int = 0

    @property
    def lateness(self) -> str:
        """A missed deadline, in words that follow the function's name."""
        return f"took over {self.seconds:g} s (reward.timeout_seconds)"


class BadResult(Exception):
    """A check raises this, with words that follow the function's name."""


class CallFailed(Exception):
    """A call has no attempt left. Its cause is what the function raised, if it did."""

    def __init__(self, number: int, what: str) -> None:
        super().__init__(what)
        self.number = number
        self.what = what
        """Words that follow the function's name."""


class _Attempt(NamedTuple):
    number: int
    earlier: int = 0
    """How many attempts have failed."""

    @property
    def pause(self) -> float:
        return FIRST_PAUSE_SECONDS * 2 ** (self.earlier - 1) if self.earlier else 0.0


def call_all(
    calls: Sequence[Callable[[], Any]], limits: Limits, check: Callable[[Any], Any]
) -> list[Any]:
    """Each call's result, awaited if it is awaitable, and then passed through `check`.

    Raises:
        CallFailed: For the first call that raised, was late or failed its check in every attempt.
    """
    results: list[Any] = [None] * len(calls)
    waiting = deque(_Attempt(number) for number in range(len(calls)))
    deadlines: dict[_Attempt, float] = {}
    finished: queue.SimpleQueue[tuple[_Attempt, Any, BaseException | None]] = queue.SimpleQueue()

    def run(attempt: _Attempt) -> None:
        time.sleep(attempt.pause)
        try:
            finished.put((attempt, check(awaited(calls[attempt.number](), limits.seconds)), None))
        except BaseException as error:  # code that a model wrote may call exit()
            finished.put((attempt, None, error))

    def fail(attempt: _Attempt, what: str, cause: BaseException | None) -> None:
        if attempt.earlier == limits.retries:
            raise CallFailed(attempt.number, what) from cause
        waiting.appendleft(_Attempt(attempt.number, attempt.earlier + 1))

    while waiting or deadlines:
        while waiting and len(deadlines) < limits.concurrency:
            attempt = waiting.popleft()
            deadlines[attempt] = time.monotonic() + attempt.pause + limits.seconds
            threading.Thread(target=run, args=(attempt,), daemon=True).start()

        next_due = min(deadlines, key=deadlines.__getitem__)
        try:
            attempt, result, error = finished.get(
                timeout=max(deadlines[next_due] - time.monotonic(), 0)
            )
        except queue.Empty:
            del deadlines[next_due]
            fail(next_due, limits.lateness, None)
            continue
        if deadlines.pop(attempt, None) is None:  # it was given up already
            continue
        if error is None:
            results[attempt.number] = result
        else:
            fail(attempt, describe(error), error)
    return results


def describe(error: BaseException) -> str:
    """A failure, in words that follow the function's name."""
    return str(error) if isinstance(error, BadResult) else f"raised {error!r}"


def awaited(result: Any, seconds: float) -> Any:
    """The result, or what awaiting it gives. It is cancelled soon after these seconds."""
    if not inspect.isawaitable(result):
        return result
    value, exit_request = asyncio.run_coroutine_threadsafe(
        _guarded(result, seconds), _loop()
    ).result()
    if exit_request is not None:
        raise exit_request
    return value


async def _guarded(result: Awaitable[Any], seconds: float) -> tuple[Any, SystemExit | None]:
    """An exit that left a task would end the loop for all the others."""
    try:
        # The caller's own deadline comes first, and words the failure.
        async with asyncio.timeout(seconds + FIRST_PAUSE_SECONDS):
            return await result, None
    except SystemExit as exit_request:
        return None, exit_request


_LOOP_LOCK = threading.Lock()


def _loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since a user's client belongs to the loop that first used it."""
    with _LOOP_LOCK:
        return _started_loop()


@functools.cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
