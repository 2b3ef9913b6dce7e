"""A second Python, for checks that import or patch what the other tests must never see."""

import contextlib
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

PEERS = Path(__file__).parents[2] / ".peers"
ISOLATED = PEERS / "isolated"
TIMEOUT_SECONDS = 90

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")


@contextlib.contextmanager
def second_python(prepare, *arguments):
    """Yield `call(function, ...)`, which runs in one new process, after `prepare(*arguments)`.

    The process serves every call, since its imports take longer than most checks.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        pid = process.submit(os.getpid).result()

        def call(function, *args, **kwargs):
            try:
                return process.submit(function, *args, **kwargs).result(TIMEOUT_SECONDS)
            except TimeoutError:
                os.kill(pid, signal.SIGKILL)  # or every later call would wait as long
                raise

        call(prepare, *arguments)
        yield call


@contextlib.contextmanager
def first_on_path(folder):
    """Let imports prefer `folder` for a moment."""
    assert folder.is_dir(), f"{folder} is missing: run `make peers`"
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
