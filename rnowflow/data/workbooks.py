"""Reads a sheet of an Excel workbook. Every cell becomes text, as in a CSV file."""

import datetime
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from importlib import import_module
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from rnowflow.data.spreadsheets import HEADER_SEARCH_ROWS, check_header
from rnowflow.errors import Refused, suggest

Rows = Iterator[tuple[int, list[str]]]


def read_workbook(
    path: Path, name: str, sheet: str | None, is_header: Callable[[Sequence[str]], bool]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the numbered rows of the named sheet, or of the only visible one that has a known header."""
    with path.open("rb") as file:
        try:
            with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles and extensions
                workbook = import_module("openpyxl").load_workbook(file, read_only=True, data_only=True)
            chosen = _choose_sheet(workbook, name, sheet, is_header)
            header_line, header = _find_header(chosen, is_header)
            check_header(header, name, header_line)
            for line, cells in _rows(chosen):
                if line > header_line and cells != header:
                    pairs = zip_longest(header, cells, fillvalue="")
                    yield line, {column: cell for column, cell in pairs if column}
        except Refused:
            raise
        except Exception as error:  # openpyxl passes on the errors of zipfile, zlib and the XML parser
            fix = "unpack it if it is a zip file, or else save it as .xlsx or as CSV UTF-8"
            raise Refused(f"the file can't be read as a workbook: {error}", fix, name) from error


def _choose_sheet(workbook: Any, name: str, wanted: str | None, is_header: Callable[[Sequence[str]], bool]) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if wanted is not None:
        if wanted not in sheets:
            raise Refused(f"the workbook has no sheet {wanted!r}", suggest(wanted, sheets), name)
        return sheets[wanted]
    headers = {
        title: _find_header(sheet, is_header)[1]
        for title, sheet in sheets.items()
        if sheet.sheet_state == "visible"
    }
    known = [title for title, header in headers.items() if is_header(header)]
    titles = known or [title for title, header in headers.items() if header]
    if len(titles) > 1:
        cause = f"the workbook has rows in several sheets: {', '.join(titles)}"
        raise Refused(cause, "choose one with --sheet NAME", name)
    if not titles:
        raise Refused("the workbook has no rows", "check that this is the right file", name)
    return sheets[titles[0]]


def _find_header(sheet: Any, is_header: Callable[[Sequence[str]], bool]) -> tuple[int, list[str]]:
    """Return the first known header that is wider than the titles above it, or else the first widest row."""
    widest: tuple[int, list[str]] = 0, []
    for line, cells in islice(_rows(sheet), HEADER_SEARCH_ROWS):
        if sum(map(bool, cells)) > sum(map(bool, widest[1])):
            widest = line, [cell.strip() for cell in cells]
            if is_header(cells):
                break
    return widest


def _rows(sheet: Any) -> Rows:
    sheet.reset_dimensions()  # some programs store a wrong size, which would cut rows off
    for line, row in enumerate(sheet.iter_rows(), 1):
        if any(cells := [_cell_text(cell.value, cell.number_format or "") for cell in row]):
            yield line, cells


def _cell_text(value: Any, number_format: str) -> str:
    """Return a cell's unrounded value as text. Of its format, only a percent sign and leading zeros apply."""
    if value is None or isinstance(value, str):
        text = re.sub(r"_x00([01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value or "").replace(
            "\r\n", "\n"
        )
        return text if "\n" in text.strip() else text.strip()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value).lower()
    number = Decimal(f"{value:.15g}" if isinstance(value, float) else value)
    if "%" in re.sub(r'"[^"]*"|\\.', "", number_format):
        return f"{(number * 100).normalize():f}%"
    return f"{number:f}".zfill(len(number_format) if set(number_format) == {"0"} else 0)
