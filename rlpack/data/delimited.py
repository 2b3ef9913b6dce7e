"""CSV and TSV files, as spreadsheets and export tools save them."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from rlpack.data.rows import Row, plain_name
from rlpack.errors import DataError

DELIMITERS = ",;\t|"
MAX_CELL_CHARACTERS = 2**31 - 1
MAX_LINES_ABOVE_HEADER = 30
TOTAL_LABEL = re.compile(r"(grand |sub-?)?totals?( \(.*\))?:?|sum:?", re.IGNORECASE)
FORMULA_OR_NO_WORDS = re.compile(r"=.*|[\W\d]*")

log = logging.getLogger("rlpack")


def read(text: str, path: Path, header_names: Sequence[str]) -> list[Row]:
    """Read the rows under the header.

    Args:
        text: The file's content.
        path: The file, for messages.
        header_names: The header is the first line that has one of these as a cell, or else the
            first that is not blank.

    Raises:
        DataError: The quoting is broken, or a row does not fit the header.
    """
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines_above, delimiter = _find_header(text, header_names)
    lines = itertools.islice(io.StringIO(text), lines_above, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    rows = []
    try:
        for cells in reader:
            where = f"{path}, line {lines_above + reader.line_num}"
            if _is_blank(cells):
                continue
            if not header:
                _check_header(cells, where)
                header = cells
                continue
            _check_row(cells, header, where)
            values = {name: cell.strip() for name, cell in zip(header, cells, strict=False)}
            rows.append(Row(values, where, semicolons=delimiter == ";"))
    except csv.Error as error:
        raise DataError(f"{path}, line {lines_above + reader.line_num}: {error}") from None
    return rows


def _find_header(text: str, header_names: Sequence[str]) -> tuple[int, str]:
    """Return the number of lines above the header, and the delimiter."""
    wanted = {plain_name(name) for name in header_names}
    for number, line in enumerate(itertools.islice(io.StringIO(text), MAX_LINES_ABOVE_HEADER)):
        delimiter = _commonest_delimiter(line)
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if wanted.intersection(map(plain_name, cells)):
            return number, delimiter
    first_line = text.lstrip().partition("\n")[0]
    return 0, _commonest_delimiter(first_line)


def _commonest_delimiter(line: str) -> str:
    return max(DELIMITERS, key=line.count)


def _is_blank(cells: Sequence[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _check_header(cells: list[str], where: str) -> None:
    names = [plain_name(cell) for cell in cells if cell.strip()]
    if len(set(names)) < len(names):
        raise DataError(f"{where}: two columns have the same name")


def _check_row(cells: list[str], header: list[str], where: str) -> None:
    if cells == header:
        raise DataError(f"{where}: the header is repeated")
    if not _is_blank(cells[len(header) :]):
        raise DataError(
            f"{where}: {len(cells)} cells under the header {header}; "
            "a cell that holds the delimiter needs quotes"
        )


def without_totals(rows: list[Row]) -> list[Row]:
    """Leave out the rows of totals that end a sheet, and report each, and any note."""
    end = len(rows)
    while end > 1 and _is_total(rows[end - 1]):
        end -= 1
    for row in rows[end:]:
        log.warning(f"{row.where} is a row of totals, and is left out")
    last = rows[end - 1]
    if len(last.values) == 1 < len(rows[0].values):
        log.warning(f"{last.where} has only one cell; remove it if it is a note, not a prompt")
    return rows[:end]


def _is_total(row: Row) -> bool:
    """Whether the row's only words are a label such as `Total`."""
    worded = [cell for cell in row.values.values() if not FORMULA_OR_NO_WORDS.fullmatch(cell)]
    return len(worded) == 1 and TOTAL_LABEL.fullmatch(worded[0]) is not None
