"""Parquet files, whose fixed column types change the values that were written to them."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from rlpack.data.rows import Row
from rlpack.errors import DataError

NARROW_FLOATS = {pyarrow.float16(): np.float16, pyarrow.float32(): np.float32}
# A struct with one of these fields is a chat message, or the description of a tool.
CHAT_FIELDS = {"role", "function", "parameters"}


def read(path: Path) -> list[Row]:
    """Read the rows as they are stored.

    Raises:
        DataError: The file is damaged, or is not Parquet.
    """
    try:
        records = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"{path}: not a Parquet file ({error})") from None
    return [Row(values, f"{path}, row {number}") for number, values in enumerate(records, 1)]


def as_written(rows: list[Row], path: Path) -> list[Row]:
    """Return the rows of `read(path)` with the values that a JSONL file would hold."""
    types = {field.name: field.type for field in pyarrow.parquet.read_schema(path)}
    restored = []
    for row in rows:
        values = {name: _restore(value, types.get(name)) for name, value in row.values.items()}
        restored.append(Row(values, row.where))
    return restored


def _restore(value: Any, stored_as: Any, in_chat: bool = False) -> Any:
    if isinstance(value, float) and stored_as in NARROW_FLOATS:
        # The shortest decimal that is stored so: 0.1, not 0.10000000149011612.
        return float(str(NARROW_FLOATS[stored_as](value)))
    if isinstance(value, dict) and isinstance(stored_as, pyarrow.StructType):
        # Each struct has the fields of all the others, as nulls. A chat template would print them.
        return {
            field.name: _restore(value[field.name], field.type, in_chat)
            for field in stored_as
            if not (in_chat and value[field.name] is None)
        }
    if not isinstance(value, list) or not value:
        return value
    if isinstance(stored_as, pyarrow.MapType):
        pairs = [(key, _restore(item, stored_as.item_type, in_chat)) for key, item in value]
        return dict(pairs) if in_chat else pairs
    if isinstance(value[0], int):  # token ids: long, and stored exactly
        return value
    holds_chat = isinstance(value[0], dict) and not CHAT_FIELDS.isdisjoint(value[0])
    item_type = getattr(stored_as, "value_type", None)
    return [_restore(item, item_type, in_chat or holds_chat) for item in value]
