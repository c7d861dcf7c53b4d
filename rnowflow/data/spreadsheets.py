"""Reads CSV files as spreadsheets save them. Every cell stays the text that it was."""

import codecs
import csv
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import TextIO

from rnowflow.errors import Problems, Refused
from rnowflow.project.rows import MAX_ROW_CHARACTERS
from rnowflow.utils.textfiles import UNDECODABLE, open_text

log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
HEADER_WITHIN = 30
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_PADDING = " \t\ufeff\x1a\xa0\u200b"
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!)")


def read_csv(
    path: Path, name: str, encoding: str | None, is_header: Callable[[Sequence[str]], bool], problems: Problems
) -> Iterator[tuple[int, dict[str, str]]]:
    """Rows with their lines. The header is a row that `is_header` knows, under any usual delimiter."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_encoded(path, name, encoding) as file:
        delimiter, header_line, header = _find_header(file, is_header, name)
        check_header(header, name, header_line)
        width = max(at for at, column in enumerate(header, 1) if column)
        for line, cells in _rows(file, delimiter, name):
            if line <= header_line or [cell.strip(_PADDING) for cell in cells] == header:
                continue
            pairs = list(zip_longest(header, cells, fillvalue=""))
            if UNDECODABLE.search("".join(cells)):
                problems.add("the row is not in the file's encoding", "save it as CSV UTF-8", name, line)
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


def open_encoded(path: Path, name: str, encoding: str | None) -> TextIO:
    """Open a file in the given encoding, or else as Unicode, or else as Windows-1252."""
    if encoding:
        try:
            codecs.lookup(encoding)
        except LookupError:
            raise Refused(f"there is no encoding {encoding!r}", "name one such as cp1251 or shift_jis") from None
        return path.open(encoding=encoding, errors="rnowflow.mark")
    file, broken = open_text(path), False
    while chunk := file.read(2**16):
        broken = broken or UNDECODABLE.search(chunk) is not None
        if not UNDECODABLE.sub("", chunk).isascii():  # some of it is Unicode, so the rest is damage
            broken = False
            break
    if not broken or not file.encoding.startswith("utf-8"):
        file.seek(0)
        return file
    file.close()
    log.warning("%s is not UTF-8, so it is read as Windows-1252. For another, add --encoding.", name)
    return path.open(encoding="cp1252", errors="rnowflow.mark")


def _find_header(
    file: TextIO, is_header: Callable[[Sequence[str]], bool], name: str
) -> tuple[str, int, list[str]]:
    """If no row is known, the first of the widest is taken, for the refusal to quote."""
    file.seek(0)
    stated = _SEPARATOR_LINE.fullmatch(file.readline(20).lstrip("\ufeff"))
    found = []
    for delimiter in stated[1] if stated else _DELIMITERS:
        widest = 0
        try:
            for line, cells in islice(_rows(file, delimiter, name), bool(stated), HEADER_WITHIN):
                header = [cell.strip(_PADDING) for cell in cells]
                if (width := sum(map(bool, header))) > widest:  # a title is narrower than the header below it
                    found.append((delimiter, line, header))
                    widest = width
                    if is_header(header):
                        break
        except Refused:
            continue
    if not found:
        raise Refused("has no rows that can be read", "is this the right file?", name)
    return max(found, key=lambda one: (is_header(one[2]), one[1] == found[0][1], sum(map(bool, one[2]))))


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
