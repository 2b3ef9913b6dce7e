"""Each replacement takes verl's original as its first argument, and may leave a call to it."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


def around(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """A function that looks like `original`, and calls `replacement(original, ...)`."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return call


def named_arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> SimpleNamespace:
    """A call's arguments under the names that `function` gives them, with its defaults."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return SimpleNamespace(**bound.arguments)
