"""A time limit on code that we do not control."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

# Not SIGALRM: reward functions use that for time limits of their own, as math-verify does, and
# each of theirs would cancel ours. This one is ignored by default, so a late one does no harm.
WAKE_SIGNAL = signal.SIGURG


class Expired(BaseException):
    """The time is up. It is not an `Exception`, which reward functions often catch."""


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[None]:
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
