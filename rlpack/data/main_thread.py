"""For a user's function that sets signal handlers, as math-verify does for its time limits.

Python allows that only on the main thread. On another the function would fail, and many catch the
error and return 0. So the attempt is noticed, and such a function is called here instead.
"""

import _signal
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rlpack.data.calls import CallFailed, Limits, awaited, describe
from rlpack.ops.patching import replaced

# Not SIGALRM: reward functions use that for time limits of their own, as math-verify does, and
# each of theirs would cancel ours. This one is ignored by default, so a late one does no harm.
WAKE_SIGNAL = signal.SIGURG


class Expired(BaseException):
    """The time is up. It is not an `Exception`, which reward functions often catch."""


@contextlib.contextmanager
def noticing_signals() -> Iterator[threading.Event]:
    """An event that is set if another thread tries to set a signal handler within the block."""
    tried = threading.Event()
    stock = _signal.signal

    def noticing(*args: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            tried.set()
        return stock(*args)

    with replaced(_signal, "signal", noticing):  # what `signal.signal` calls, however imported
        yield tried


def call_in_turn(
    calls: Sequence[Callable[[], Any]], limits: Limits, check: Callable[[Any], Any]
) -> list[Any]:
    """As `call_all`, but on this thread, one at a time and with one attempt each."""
    results = []
    for number, call in enumerate(calls):
        try:
            with _deadline(limits.seconds):
                results.append(check(awaited(call(), limits.seconds)))
        except Expired:
            raise CallFailed(number, limits.lateness) from None
        except (Exception, SystemExit) as error:
            raise CallFailed(number, describe(error)) from error
    return results


@contextlib.contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Raise `Expired` in the block once it has run that long.

    Only the main thread receives signals, so on any other there is no limit.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    main_thread = threading.get_ident()
    is_due = threading.Event()

    def wake() -> None:
        is_due.set()
        signal.pthread_kill(main_thread, WAKE_SIGNAL)

    def expire(*_: Any) -> None:
        if is_due.is_set():
            raise Expired

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), wake)
    timer.daemon = True
    previous_handler = signal.signal(WAKE_SIGNAL, expire)
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        signal.signal(WAKE_SIGNAL, previous_handler)
