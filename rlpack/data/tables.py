"""The rows of a JSONL, JSON, Parquet, CSV or TSV file.

Reading has two stages. `stored_rows` gives the values as the file stores them, and `read_rows`
then removes what the program that saved the file added. Runs of format 1 are recognised by a
digest of the first stage, so new cleaning belongs in the second.
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlpack.data import delimited, parquet
from rlpack.data.rows import Row
from rlpack.errors import DataError

__all__ = ["Row", "read_rows", "stored_rows"]

MAX_BYTES = 8 * 2**30
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITED_SUFFIXES = (".csv", ".tsv")
PARQUET_SUFFIX = ".parquet"
SUFFIXES = (*JSON_SUFFIXES, *DELIMITED_SUFFIXES, PARQUET_SUFFIX)
NOT_JSON_SPACE = re.compile(r"[^ \t\n\r]")


def read_rows(path: str | Path, header_names: Sequence[str] = ()) -> list[Row]:
    """Read a file's rows as their author meant them.

    Args:
        path: The file. Its suffix names the format.
        header_names: Names of which a CSV file's header should hold one. They tell the header
            from a title above it.

    Returns:
        At least one row.

    Raises:
        DataError: The file is missing, empty, too large or malformed.
    """
    path = Path(path).expanduser()
    rows = stored_rows(path, header_names)
    suffix = path.suffix.lower()
    if suffix == PARQUET_SUFFIX:
        return parquet.as_written(rows, path)
    if suffix in DELIMITED_SUFFIXES:
        return delimited.without_totals(rows)
    return rows


def stored_rows(path: str | Path, header_names: Sequence[str] = ()) -> list[Row]:
    """Like `read_rows`, but nothing is cleaned."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if not path.is_file():
        raise DataError(f"{path} is not a file")
    if suffix not in SUFFIXES:
        raise DataError(f"{path}: the name must end in one of {', '.join(SUFFIXES)}")
    if path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path} is past the limit of {MAX_BYTES // 2**30} GiB")

    if suffix == PARQUET_SUFFIX:
        rows = parquet.read(path)
    elif suffix in DELIMITED_SUFFIXES:
        rows = delimited.read(_text(path), path, header_names)
    else:
        rows = list(_json_rows(_text(path), path))
    if not rows:
        raise DataError(f"{path} has no rows")
    return rows


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, line {line}: not UTF-8 text ({error.reason}); save the file as UTF-8"
        ) from None


def _json_rows(text: str, path: Path) -> Iterator[Row]:
    """One array of objects, or objects one after another, whatever the suffix says."""
    decoder = json.JSONDecoder()
    end = 0
    line = 1
    while next_value := NOT_JSON_SPACE.search(text, end):
        start = next_value.start()
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise DataError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
        except (ValueError, RecursionError) as error:  # Python's limits on digits and on nesting
            raise DataError(f"{path}, line {line}: cannot be read ({error})") from None
        if isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield _json_row(item, f"{path}, row {number}")
        else:
            yield _json_row(value, f"{path}, line {line}")
        line += text.count("\n", start, end)


def _json_row(value: Any, where: str) -> Row:
    if not isinstance(value, dict):
        raise DataError(f"{where}: expected an object with named fields, got {str(value)[:60]}")
    return Row(value, where)
