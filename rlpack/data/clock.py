"""Stopping the clock of a chat template that shows today's date."""

import functools
import string
from datetime import datetime
from typing import Any

# transformers gives a template only plain data, never a function. So the template gets a macro
# that hides the global `strftime_now`, and the value of each directive as data.
CLOCK_MACRO = (
    "{% macro strftime_now(format) %}"
    "{% for piece in format.split('%%') %}"
    "{% set shown = namespace(text=piece) %}"
    "{% for directive, value in stopped_clock %}"
    "{% set shown.text = shown.text.replace(directive, value) %}"
    "{% endfor %}"
    "{{ shown.text }}{{ '' if loop.last else '%' }}"
    "{% endfor %}"
    "{% endmacro %}\n"  # Jinja drops this line break, and so keeps one that begins the template
)
PADDING_FLAGS = ("", "-", "_")


def stopped_clock(tokenizer: Any, now: datetime, tools: Any = None) -> dict[str, Any]:
    """Return the keywords that make `apply_chat_template` show a given moment.

    Args:
        tokenizer: A transformers tokenizer that has a chat template.
        now: The moment.
        tools: Those of the call, since some tokenizers have another template for tools.
    """
    template = tokenizer.get_chat_template(tools=tools)
    if "strftime_now" not in template:
        return {}
    return {"chat_template": CLOCK_MACRO + template, "stopped_clock": _directives(now, now.tzinfo)}


@functools.lru_cache(maxsize=1)
def _directives(now: datetime, zone: Any) -> list[tuple[str, str]]:
    """`zone` is for the cache, to which one moment in two time zones is the same."""
    directives = [f"%{flag}{letter}" for flag in PADDING_FLAGS for letter in string.ascii_letters]
    return [(directive, now.strftime(directive)) for directive in directives]
