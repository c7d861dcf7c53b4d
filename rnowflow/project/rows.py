"""Streams the JSON rows of a data file, whether it holds one a line, an array, or indented objects."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rnowflow.errors import Problems
from rnowflow.utils.textfiles import NOT_UNICODE, UNDECODABLE, display_path, open_text

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_DEPTH = 64

_CHUNK = 2**16
_PADDING = " \t\r\n\ufeff\x1a"
_BETWEEN_ROWS = re.compile(f"[{_PADDING},]*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters", "shorten or remove it"
_TOO_DEEP = f"the row nests deeper than the limit of {MAX_DEPTH} levels", "flatten it"


class Row(NamedTuple):
    line: int
    value: Any
    text: str


class _BadRow(Exception):
    """Its arguments are a cause and a fix."""


def read_rows(path: Path, problems: Problems, name: str | None = None) -> Iterator[Row]:
    """Every well-formed row. Each broken one becomes a problem, in the file `name` if that is given."""
    name = name or display_path(path)
    with open_text(path) as file:
        start = file.read(_CHUNK).lstrip(_PADDING)
        file.seek(0)
        # One array of objects, or objects spread over lines. An array on each line is left to fail by line.
        is_array = start.startswith("[") and not re.match(r"[^\n]*\]\s*\n\s*[\[{]", start)
        rows = _streamed(file, is_array) if is_array or re.match(r"\{[ \t]*\n", start) else _by_line(file)
        for line, row in rows:
            try:
                if isinstance(row, _BadRow):
                    raise row
                _check(row)
            except _BadRow as fault:
                problems.add(fault.args[0], fault.args[1], name, line)
            else:
                yield row


def _by_line(file: TextIO) -> Iterator[tuple[int, Row | _BadRow]]:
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
                yield number, _explain(error)


def _streamed(file: TextIO, is_array: bool) -> Iterator[tuple[int, Row | _BadRow]]:
    """Without line breaks to go by, nothing after a syntax error can be trusted, so that ends the reading."""
    buffer, at, line, ended = "", 0, 1, False
    expected = ["[", "]"] if is_array else []

    def read_more() -> None:
        nonlocal buffer, at, ended
        more = file.read(max(_CHUNK, len(buffer) - at))  # doubling keeps a long row's retries linear
        buffer, at, ended = buffer[at:] + more, 0, not more

    while True:
        start = _BETWEEN_ROWS.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if at == len(buffer):
            if ended:
                break
            read_more()
        elif expected and buffer[at] == expected[0]:
            at, expected = at + 1, expected[1:]
        else:
            try:
                value, end = _DECODER.raw_decode(buffer, at)
            except (ValueError, RecursionError, _BadRow) as error:
                cut_short = isinstance(error, json.JSONDecodeError) and not ended and _may_be_cut(error)
                if cut_short and len(buffer) - at <= MAX_ROW_CHARACTERS:
                    read_more()
                    continue
                fault = _BadRow(*_TOO_LONG) if cut_short else _explain(error)
                line += buffer.count("\n", at, getattr(error, "pos", at))
                yield line, _BadRow(f"{fault.args[0]}; the rest of the file was not read", fault.args[1])
                return
            too_long = end - at > MAX_ROW_CHARACTERS
            yield line, _BadRow(*_TOO_LONG) if too_long else Row(line, value, buffer[at:end])
            line, at = line + buffer.count("\n", at, end), end
    if expected:
        yield line, _BadRow("the array is never closed", "the file may be cut short; if it is whole, add `]`")


def _may_be_cut(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated string") or error.pos > len(error.doc) - 16


def _explain(error: Exception) -> _BadRow:
    if isinstance(error, _BadRow):
        return error
    if isinstance(error, RecursionError):
        return _BadRow(*_TOO_DEEP)
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 15) : error.pos + 15]
        cause = f"the row is not valid JSON: {error.msg.removesuffix(' at').lower()} near {near!r}"
        return _BadRow(cause, "write each row as one JSON object, with straight double quotes and no comments")
    return _BadRow("the row has a number with too many digits", "put it in quotes")


def _check(row: Row) -> None:
    text = row.text
    if text.count("{") + text.count("[") > MAX_DEPTH and _is_too_deep(row.value):
        raise _BadRow(*_TOO_DEEP)
    if not text.isascii() and UNDECODABLE.search(text):
        raise _BadRow(f"the row {NOT_UNICODE[0]}", NOT_UNICODE[1])
    if _ESCAPED_SURROGATE.search(text) and UNDECODABLE.search(json.dumps(row.value, ensure_ascii=False)):
        raise _BadRow("the row has half of a \\ud800-style surrogate pair", "complete or remove that character")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (
            one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)
        )
        level = [child for some in children for child in some if isinstance(child, dict | list)]
    return bool(level)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    built = dict(pairs)
    if len(built) < len(pairs):
        repeated = next(key for (key, _), kept in zip(pairs, [*built, None], strict=False) if key != kept)
        raise _BadRow(f"the row has the key {repeated!r} twice", "keep one of the two")
    return built


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
