"""Reads the JSON records that carry a stored folder's format version."""

from pathlib import Path
from typing import Any

from rnowflow.errors import Refused
from rnowflow.runs.jsonfiles import Record, parse_object
from rnowflow.utils.textfiles import display_path


def read_record(file: Path, expected: str, newest: int) -> dict[str, Any]:
    """Read a record, and refuse it if it is damaged or its format is later than `newest`."""
    values, fix = parse_object(file.read_bytes()) or {}, "restore it from a backup"
    if not isinstance(version := values.get("format_version"), int):
        raise Refused(f"this file is not {expected}", fix, display_path(file))
    if version > newest:
        raise Refused(
            f"this file has format version {version}, from a newer release", "upgrade rnowflow", display_path(file)
        )
    return Record(values, file, fix)
