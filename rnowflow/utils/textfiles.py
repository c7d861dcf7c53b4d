"""Opens text files however they were saved: UTF-8, UTF-16 or UTF-32, any BOM, any line ending."""

import codecs
import os
import re
from pathlib import Path
from typing import TextIO

from rnowflow.errors import Refused

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
UNDECODABLE = re.compile("[\ud800-\udfff]")
"""What `open_text` puts in place of bytes that it can't decode. No valid text holds one."""
NOT_UNICODE = ("has bytes that are not valid UTF-8 or UTF-16", "save the file as UTF-8")

codecs.register_error("rnowflow.mark", lambda error: ("\udfff", error.end))


def display_path(path: Path) -> str:
    """The path as a user would type it from here."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative


def open_text(path: Path) -> TextIO:
    try:
        with path.open("rb") as file:
            start = file.read(4)
        return path.open(encoding=_encoding(start), errors="rnowflow.mark")
    except OSError as error:
        raise Refused(
            f"can't be read: {error.strerror}", "check its name and permissions", display_path(path)
        ) from error


def read_text(path: Path, limit: int) -> str:
    with open_text(path) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise Refused(
            f"is longer than the limit of {limit:,} characters", "is this the right file?", display_path(path)
        )
    if bad := UNDECODABLE.search(text):
        raise Refused(*NOT_UNICODE, display_path(path), text.count("\n", 0, bad.start()) + 1)
    return text.lstrip("\ufeff").rstrip("\x1a")


def _encoding(start: bytes) -> str:
    for bom, encoding in _BOMS:
        if start.startswith(bom):
            return encoding
    # These formats start with an ASCII character, so a zero byte beside it means UTF-16 without a BOM.
    if len(start) > 1 and start[:2].count(0) == 1:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"
