"""Rows of a JSONL, JSON, Parquet or CSV file, and their columns by name."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MAX_BYTES = 8 * 2**30


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    where: str
    """The file, and the line or row in it."""

    def get(self, column: str) -> Any:
        """Whatever the case of the name. Dots reach into nested fields."""
        value: Any = self.values
        for name in [column] if column in value else column.split("."):
            fields = value if isinstance(value, dict) else {}
            value = fields.get(
                name, next((v for k, v in fields.items() if _plain(k) == _plain(name)), None)
            )
        return value


def _plain(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def find_column(rows: Sequence[Row], names: Sequence[str], setting: str) -> str | None:
    """The first of `names` if the file has it, else the only one of the others that it has."""
    found = [name for name in names if any(row.get(name) is not None for row in rows[:1000])]
    if len(found) > 1 and found[0] != names[0]:
        raise ValueError(
            f"{rows[0].where}: columns {' and '.join(found)} both fit; choose one with {setting}"
        )
    return found[0] if found else None


def read_rows(path: str | Path) -> list[Row]:
    path = Path(path).expanduser()
    readers = {
        ".jsonl": _json,
        ".ndjson": _json,
        ".json": _json,
        ".csv": _csv,
        ".tsv": _csv,
        ".parquet": _parquet,
    }
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    if path.suffix.lower() not in readers:
        raise ValueError(f"{path}: the name must end in one of {', '.join(readers)}")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is past the limit of {MAX_BYTES // 2**30} GiB")
    rows = []
    for place, values in readers[path.suffix.lower()](path):
        if not isinstance(values, dict):
            raise ValueError(
                f"{path}, {place}: expected an object with named fields, got {str(values)[:60]}"
            )
        rows.append(Row(values, f"{path}, {place}"))
    if not rows:
        raise ValueError(f"{path} has no rows")
    return rows


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: not UTF-8 text ({error.reason}); save the file as UTF-8"
        ) from None


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    """One array of objects, or objects one after another."""
    text, decoder, at, line = _text(path), json.JSONDecoder(), 0, 1
    while (start := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
        if isinstance(value, list):
            yield from ((f"row {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, at)


def _csv(path: Path) -> Iterator[tuple[str, Any]]:
    text = _text(path)
    delimiter = max(",;\t|", key=text.lstrip().partition("\n")[0].count)
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = cells
                if len({_plain(name) for name in cells if name.strip()}) < sum(
                    bool(name.strip()) for name in cells
                ):
                    raise csv.Error("two columns have the same name")
            elif cells == header:
                raise csv.Error("the header is repeated")
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(
                    f"{len(cells)} cells under the header {header}; the header must be the first line"
                )
            else:
                yield (
                    f"line {reader.line_num}",
                    dict(zip(header, map(str.strip, cells), strict=False)),
                )
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path}: not a Parquet file ({error})") from None
    yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
