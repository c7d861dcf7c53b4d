"""Reads the JSON files of a run. One that is damaged is refused by its name and line."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rnowflow.errors import Refused
from rnowflow.utils.textfiles import display_path

Row = dict[str, Any]


class Record(dict[str, Any]):
    """A file's JSON object. Asking for a key that it has lost is refused, with the file's name."""

    def __init__(self, values: Row, file: Path, fix: str) -> None:
        super().__init__(values)
        self._file, self._fix = file, fix

    def __missing__(self, key: str) -> Any:
        raise Refused(f"is damaged: it has no {key!r}", self._fix, display_path(self._file))


def parse_object(text: str | bytes) -> Row | None:
    """None if the text is not a JSON object."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def read_object(file: Path, fix: str) -> Record:
    if (values := parse_object(file.read_bytes())) is None:
        raise Refused("is damaged: it is not a JSON object", fix, display_path(file))
    return Record(values, file, fix)


def read_rows(file: Path, what: str, is_valid: Callable[[Row], bool]) -> Iterator[Row]:
    """A last line that is cut short is passed over: it is being written, or a crash broke it off."""
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if (row := parse_object(line)) is not None and is_valid(row):
                yield row
            elif line.strip() and line.endswith("\n"):
                cause = f"is damaged: this line is not {what}"
                raise Refused(cause, "mend or delete the line", display_path(file), number)
