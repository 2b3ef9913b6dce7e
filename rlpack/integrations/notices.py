"""Tell the user, once, which path a framework's job takes."""

import functools
import logging
from collections.abc import Mapping
from typing import Any


@functools.cache
def say(message: str) -> None:
    """Log each message once."""
    logging.getLogger("rlpack").warning(f"rlpack: {message}")


def first_that_holds(reasons: Mapping[str, Any]) -> str | None:
    """The first key whose value is true."""
    return next((reason for reason, holds in reasons.items() if holds), None)
