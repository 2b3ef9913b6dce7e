"""Text and chat messages in a cell, brought to the one form that chat templates take."""

import ast
import contextlib
import json
import re
from typing import Any

from rlpack.errors import DataError

Message = dict[str, Any]
Prompt = str | list[Message]

TEXT_PART_TYPES = ("text", "input_text", "output_text")
OPENS_A_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*\\?["']""")
ROLE_KEY = re.compile(r"""["']role\\?["']\s*:""")
PROSE_AFTER_THE_LIST = re.compile(r"\}\s*\][^\[\]{}]*\w[^\[\]{}]*\Z")
LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_list(cell: Any) -> Any:
    """Return the list that a text cell spells in JSON or as Python prints it, or else the cell."""
    if not isinstance(cell, str) or not cell.lstrip().startswith("["):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    # pandas writes a list that came from Parquet as numpy prints it: line breaks, and no commas.
    source = re.sub(r"\}\n \{", "}, {", cell.strip())
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(source)
    return cell


def read_text_or_messages(cell: Any, where: str, column: str) -> Prompt:
    """Read a cell that holds text or a chat.

    Args:
        cell: Text, a list of messages, or such a list spelled as text.
        where: The cell's file and line, for messages.
        column: The cell's column, for messages.

    Returns:
        The text, or messages that each have a role and text as their content.

    Raises:
        DataError: The cell is empty, or holds something else.
    """
    if isinstance(cell, str) and _spells_messages(cell):
        cell = parse_list(cell)
        # Taken as text, it would show the model the assistant's turns.
        if isinstance(cell, str):
            raise DataError(
                f"{where}: {column} looks like chat messages, but is neither JSON nor a Python list"
            )
    check_characters(cell, where, column)
    if isinstance(cell, str) and cell.strip():
        return cell
    if not isinstance(cell, list) or not cell:
        raise DataError(f"{where}: {column} must be text or chat messages, got {cell!r}")
    return [_read_message(message, where, column) for message in cell]


def check_characters(value: Any, where: str, column: str) -> None:
    """Raise a `DataError` if the value holds half of a UTF-16 pair, which no tokenizer takes."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    half = LONE_SURROGATE.search(text)
    if half:
        raise DataError(
            f"{where}: {column} holds {half[0]!a}, which is half of a character; "
            "the text was probably cut inside an emoji"
        )


def _spells_messages(text: str) -> bool:
    if not OPENS_A_LIST_OF_OBJECTS.match(text) or not ROLE_KEY.search(text):
        return False
    # A prompt may quote a chat and then ask about it.
    return not PROSE_AFTER_THE_LIST.search(text)


def _read_message(stored: Any, where: str, column: str) -> Message:
    malformed = f"{where}: each message in {column} needs a role and text as its content"
    if not isinstance(stored, dict) or not isinstance(stored.get("role"), str):
        raise DataError(malformed)
    # Templates ask whether a key is there, not whether it has a value.
    message = {key: value for key, value in stored.items() if value is not None}
    message["role"] = message["role"].strip().lower()

    calls = parse_list(message.pop("tool_calls", None))
    if calls:
        if not isinstance(calls, list):
            raise DataError(f"{where}: tool_calls in {column} must be a list")
        message["tool_calls"] = [_read_tool_call(call) for call in calls]
        message.setdefault("content", "")

    content = message.get("content")
    if isinstance(content, list):
        message["content"] = "".join(_part_text(part, where, column) for part in content)
    elif not isinstance(content, str):
        raise DataError(malformed)
    return message


def _read_tool_call(call: Any) -> Any:
    """OpenAI's API spells the arguments as JSON text, which a template would quote again."""
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            with contextlib.suppress(ValueError):
                return call | {"function": function | {"arguments": json.loads(arguments)}}
    return call


def _part_text(part: Any, where: str, column: str) -> str:
    match part:
        case str(text):
            return text
        case {"text": str(text)} if part.get("type", "text") in TEXT_PART_TYPES:
            return text
    raise DataError(f"{where}: a message in {column} has a part that is not text: {part!r:.60}")
