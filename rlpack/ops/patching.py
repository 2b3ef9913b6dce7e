"""Borrow part of a model for one call."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(target: Any, name: str, value: Any) -> Iterator[None]:
    before = {name: vars(target)[name]} if name in vars(target) else {}
    vars(target)[name] = value
    try:
        yield
    finally:
        del vars(target)[name]
        vars(target).update(before)
