"""Streams the rows of a JSON file: one object a line, one array, or a series of indented objects."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rnowflow.errors import Problems
from rnowflow.utils.textfiles import UNDECODABLE, display_path, open_text

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_DEPTH = 64

_CHUNK = 2**16
_PADDING = " \t\r\n\ufeff\x1a"
_BETWEEN_ROWS = re.compile(f"[{_PADDING},]*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters", "shorten or remove it"
_TOO_DEEP = f"the row nests deeper than the limit of {MAX_DEPTH} levels", "flatten it"


class Row(NamedTuple):
    """One row of a data file: its line number, its parsed value and its JSON text."""

    line: int
    value: Any
    text: str


class _BadRow(Exception):
    """A row can't be read. The arguments are the cause and the fix."""


def read_rows(path: Path, problems: Problems, name: str | None = None) -> Iterator[Row]:
    """Yield the well-formed rows, and add the others to `problems`. `name` is the file's name in messages."""
    name = name or display_path(path)
    with open_text(path) as file:
        start = file.read(_CHUNK).lstrip(_PADDING)
        file.seek(0)
        # A file with an array on each line is read by line, so that each of those lines is reported.
        is_array = start.startswith("[") and not re.match(r"[^\n]*\]\s*\n\s*[\[{]", start)
        rows = _read_stream(file, is_array) if is_array or re.match(r"\{[ \t]*\n", start) else _read_lines(file)
        for line, row in rows:
            try:
                if isinstance(row, _BadRow):
                    raise row
                _check_row(row)
            except _BadRow as bad_row:
                problems.add(bad_row.args[0], bad_row.args[1], name, line)
            else:
                yield row


def _read_lines(file: TextIO) -> Iterator[tuple[int, Row | _BadRow]]:
    number = 0
    while text := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(text) > MAX_ROW_CHARACTERS and not text.endswith("\n"):
            yield number, _BadRow(*_TOO_LONG)
            while text and not text.endswith("\n"):
                text = file.readline(MAX_ROW_CHARACTERS)
        elif text := text.strip(_PADDING).removesuffix(","):
            try:
                yield number, Row(number, _DECODER.decode(text), text)
            except (ValueError, RecursionError, _BadRow) as error:
                yield number, _as_bad_row(error)


def _read_stream(file: TextIO, is_array: bool) -> Iterator[tuple[int, Row | _BadRow]]:
    """Read rows that span lines. A syntax error ends the reading, since the next row's start is unknown."""
    buffer, offset, line, ended = "", 0, 1, False
    expected = ["[", "]"] if is_array else []

    def read_more() -> None:
        nonlocal buffer, offset, ended
        more = file.read(max(_CHUNK, len(buffer) - offset))  # doubling keeps a long row's retries linear
        buffer, offset, ended = buffer[offset:] + more, 0, not more

    while True:
        start = _BETWEEN_ROWS.match(buffer, offset).end()  # type: ignore[union-attr]
        line, offset = line + buffer.count("\n", offset, start), start
        if offset == len(buffer):
            if ended:
                break
            read_more()
        elif expected and buffer[offset] == expected[0]:
            offset, expected = offset + 1, expected[1:]
        else:
            try:
                value, end = _DECODER.raw_decode(buffer, offset)
            except (ValueError, RecursionError, _BadRow) as error:
                cut_short = isinstance(error, json.JSONDecodeError) and not ended and _may_be_truncated(error)
                if cut_short and len(buffer) - offset <= MAX_ROW_CHARACTERS:
                    read_more()
                    continue
                bad_row = _BadRow(*_TOO_LONG) if cut_short else _as_bad_row(error)
                line += buffer.count("\n", offset, getattr(error, "pos", offset))
                yield line, _BadRow(f"{bad_row.args[0]}; the rest of the file was not read", bad_row.args[1])
                return
            too_long = end - offset > MAX_ROW_CHARACTERS
            yield line, _BadRow(*_TOO_LONG) if too_long else Row(line, value, buffer[offset:end])
            line, offset = line + buffer.count("\n", offset, end), end
    if expected:
        yield line, _BadRow("the array is never closed", "the file may be cut short; if it is whole, add `]`")


def _may_be_truncated(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated string") or error.pos > len(error.doc) - 16


def _as_bad_row(error: Exception) -> _BadRow:
    if isinstance(error, _BadRow):
        return error
    if isinstance(error, RecursionError):
        return _BadRow(*_TOO_DEEP)
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 15) : error.pos + 15]
        cause = f"the row is not valid JSON: {error.msg.removesuffix(' at').lower()} near {near!r}"
        return _BadRow(cause, "write each row as one JSON object, with straight double quotes and no comments")
    return _BadRow("the row has a number with too many digits", "put it in quotes")


def _check_row(row: Row) -> None:
    text = row.text
    if text.count("{") + text.count("[") > MAX_DEPTH and _is_too_deep(row.value):
        raise _BadRow(*_TOO_DEEP)
    if not text.isascii() and UNDECODABLE.search(text):
        raise _BadRow("the row has bytes that are not valid UTF-8 or UTF-16", "save the file as UTF-8")
    if _ESCAPED_SURROGATE.search(text) and UNDECODABLE.search(json.dumps(row.value, ensure_ascii=False)):
        raise _BadRow("the row has half of a \\ud800-style surrogate pair", "complete or remove that character")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (
            node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)
        )
        level = [child for siblings in children for child in siblings if isinstance(child, dict | list)]
    return bool(level)


def _object_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    built = dict(pairs)
    if len(built) < len(pairs):
        repeated = next(key for (key, _), kept in zip(pairs, [*built, None], strict=False) if key != kept)
        raise _BadRow(f"the row has the key {repeated!r} twice", "keep one of the two")
    return built


_DECODER = json.JSONDecoder(object_pairs_hook=_object_without_duplicates)
