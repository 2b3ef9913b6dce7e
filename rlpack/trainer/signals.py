"""Turn the signals that would end a run into a request to save and stop."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from typing import Any

log = logging.getLogger("rlpack")

# A person sends these, and may well mean it the second time.
IMPATIENT = (signal.SIGINT, signal.SIGTERM)
# A closed terminal sends the first, often twice. Schedulers send the others before a time limit.
WARNINGS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that a signal sets. After that, Ctrl-C or SIGTERM raises `KeyboardInterrupt`."""
    stop = threading.Event()

    def handle(number: int, _: Any) -> None:
        if stop.is_set() and number in IMPATIENT:
            raise KeyboardInterrupt
        stop.set()
        log.warning("\nstopping once this step is saved; Ctrl-C or SIGTERM now stops at once")

    numbers: list[signal.Signals] = []
    if threading.current_thread() is threading.main_thread():  # only that one gets signals
        # nohup ignores SIGHUP, and a program may have its own use for the others.
        unclaimed = [number for number in WARNINGS if signal.getsignal(number) is signal.SIG_DFL]
        numbers = [*IMPATIENT, *unclaimed]
    earlier_handlers = {}
    for number in numbers:
        earlier_handlers[number] = signal.signal(number, handle)
    try:
        yield stop
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
