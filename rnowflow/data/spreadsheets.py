"""Reads CSV files as spreadsheet programs save them. Cells stay text, and are never parsed as numbers."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import TextIO

from rnowflow.data.encodings import ENCODING_FIX, open_source, undecodable_cause
from rnowflow.errors import Problems, Refused
from rnowflow.project.rows import MAX_ROW_CHARACTERS
from rnowflow.utils.textfiles import UNDECODABLE

_DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 30
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_PADDING = " \t\ufeff\x1a\xa0\u200b"
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!)")


def read_csv(
    path: Path, name: str, encoding: str | None, is_header: Callable[[Sequence[str]], bool], problems: Problems
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row with its line number. The header is the row that `is_header` accepts, under any delimiter."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_source(path, name, encoding) as file:
        delimiter, header_line, header = _find_header(file, is_header, name)
        if UNDECODABLE.search("".join(header)):
            raise Refused(undecodable_cause("the header", file), ENCODING_FIX, name, header_line)
        check_header(header, name, header_line)
        width = max(position for position, column in enumerate(header, 1) if column)
        for line, cells in _rows(file, delimiter, name):
            if line <= header_line or [cell.strip(_PADDING) for cell in cells] == header:
                continue
            pairs = list(zip_longest(header, cells, fillvalue=""))
            if UNDECODABLE.search("".join(cells)):
                problems.add(undecodable_cause("the row", file), ENCODING_FIX, name, line)
            elif any(cell.strip(_PADDING) for cell in cells[width:]):
                fix = f"put quotes around cells that hold {delimiter!r}"
                problems.add(f"the row has more cells than the header's {width}", fix, name, line)
            else:
                yield line, {column: cell if "\n" in cell else cell.strip() for column, cell in pairs if column}


def check_header(header: Sequence[str], name: str, line: int) -> None:
    named = [column.casefold() for column in header if column]
    if repeated := next((column for column in named if named.count(column) > 1), None):
        raise Refused(f"two columns are named {repeated!r}", "rename one of them", name, line)


def is_spreadsheet_error(value: object) -> bool:
    return isinstance(value, str) and _SPREADSHEET_ERROR.fullmatch(value.strip()) is not None


def _find_header(
    file: TextIO, is_header: Callable[[Sequence[str]], bool], name: str
) -> tuple[str, int, list[str]]:
    """Return the delimiter, and the header's line number and cells.

    If `is_header` accepts no row, the first of the widest rows is used, so that an error can list its columns.
    """
    file.seek(0)
    declared = _SEPARATOR_LINE.fullmatch(file.readline(20).lstrip("\ufeff"))
    candidates = []
    for delimiter in declared[1] if declared else _DELIMITERS:
        widest = 0
        try:
            for line, cells in islice(_rows(file, delimiter, name), bool(declared), HEADER_SEARCH_ROWS):
                header = [cell.strip(_PADDING) for cell in cells]
                if (width := sum(map(bool, header))) > widest:  # a title is narrower than the header below it
                    candidates.append((delimiter, line, header))
                    widest = width
                    if is_header(header):
                        break
        except Refused:
            continue
    if not candidates:
        raise Refused("the file has no rows that can be read", "check that this is the right file", name)
    return max(
        candidates,
        key=lambda candidate: (
            is_header(candidate[2]),
            candidate[1] == candidates[0][1],
            sum(map(bool, candidate[2])),
        ),
    )


def _rows(file: TextIO, delimiter: str, name: str) -> Iterator[tuple[int, list[str]]]:
    file.seek(0)
    lines = (line.lstrip("\ufeff").rstrip("\x1a") for line in file)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if any(cell.strip(_PADDING) for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:  # past a stray quote, no row can be trusted
        fix = 'close the cell\'s quotes, and write a quote inside it as ""'
        raise Refused(f"the row is not valid CSV: {error}", fix, name, line) from error
