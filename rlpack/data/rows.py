"""A row of a data file, and its columns by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlpack.errors import DataError

ROWS_SEARCHED_FOR_A_COLUMN = 1000


@dataclass(frozen=True)
class Row:
    """One record of a data file.

    Attributes:
        values: Each column's value, under the name that the file gives it.
        where: The file, and the line or row in it.
        semicolons: Whether the file parts its cells with semicolons, as spreadsheets do where the
            comma is the decimal mark.
    """

    values: dict[str, Any]
    where: str
    semicolons: bool = False

    def get(self, column: str) -> Any:
        """Return a column's value, or None. Case is ignored, and dots reach into nested fields."""
        if column in self.values:
            return self.values[column]
        value: Any = self.values
        for name in column.split("."):
            value = _field(value, name)
        return value


def _field(fields: Any, name: str) -> Any:
    if not isinstance(fields, dict):
        return None
    if name in fields:
        return fields[name]
    wanted = plain_name(name)
    for key, value in fields.items():
        if plain_name(key) == wanted:
            return value
    return None


def plain_name(name: str) -> str:
    """Return a column's name in the form by which names are compared: `ground_truth`."""
    return "_".join(name.lower().replace("-", " ").split())


def has_column(rows: Sequence[Row], name: str) -> bool:
    """Return whether any of the first rows has a value under that name."""
    return any(row.get(name) is not None for row in rows[:ROWS_SEARCHED_FOR_A_COLUMN])


def find_column(
    rows: Sequence[Row], chosen: str | None, usual: Sequence[str], setting: str
) -> str | None:
    """Find a column that a file may lack.

    Args:
        rows: The file's rows.
        chosen: The name that the user gave, if any.
        usual: The names to try otherwise. The first wins over the others.
        setting: How the user chooses the column, for messages.

    Returns:
        The column's name, or None if the user chose none and the file has no usual one.

    Raises:
        DataError: The chosen column is missing, or several usual names fit equally well.
    """
    if chosen:
        if not has_column(rows, chosen):
            raise _missing(rows, repr(chosen), setting)
        return chosen
    found = [name for name in usual if has_column(rows, name)]
    if len(found) > 1 and found[0] != usual[0]:
        names = " and ".join(found)
        raise DataError(f"{rows[0].where}: columns {names} both fit; choose one with {setting}")
    return found[0] if found else None


def require_column(
    rows: Sequence[Row], chosen: str | None, usual: Sequence[str], setting: str
) -> str:
    """Like `find_column`, but a file without the column is a `DataError`."""
    found = find_column(rows, chosen, usual, setting)
    if found is None:
        raise _missing(rows, f"named {', '.join(usual)}", setting)
    return found


def _missing(rows: Sequence[Row], wanted: str, setting: str) -> DataError:
    first = rows[0]
    return DataError(f"{first.where}: no column {wanted} among {list(first.values)}; set {setting}")
