"""Opens text files in UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line ending.

Legacy encodings are never guessed. Statistical detectors misread most short Windows-1252 files, and a wrong guess
would corrupt training data without any error.
"""

import codecs
import json
import os
import re
from pathlib import Path
from typing import TextIO

from rnowflow.errors import Refused

UNDECODABLE = re.compile("[\ud800-\udfff]")
"""Matches the lone surrogate that `open_text` puts in place of undecodable bytes. Valid text has none."""

# Marking bad bytes lets a reader name their line and go on. "surrogateescape" can't mark all bad UTF-16.
codecs.register_error("rnowflow.mark", lambda error: ("\udfff", error.end))


def display_path(path: Path) -> str:
    """Return the path relative to the working directory if it is inside it, and otherwise unchanged."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative


def read_first_bytes(path: Path, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        cause = f"the file can't be read: {error.strerror}"
        raise Refused(cause, "check its name and permissions", display_path(path)) from error


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """Open a file in `encoding`, or else as Unicode. The caller must look for `UNDECODABLE` in what it reads."""
    unicode_encoding = json.detect_encoding(read_first_bytes(path, 4))
    return path.open(encoding=encoding or unicode_encoding, errors="rnowflow.mark")


def read_text(path: Path, limit: int) -> str:
    """Return the text of a Unicode file that has at most `limit` characters."""
    with open_text(path) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        cause = f"the file is longer than the limit of {limit:,} characters"
        raise Refused(cause, "check that this is the right file", display_path(path))
    if undecodable := UNDECODABLE.search(text):
        line = text.count("\n", 0, undecodable.start()) + 1
        cause = "the line has bytes that are not valid UTF-8 or UTF-16"
        raise Refused(cause, "save the file as UTF-8", display_path(path), line)
    return text.lstrip("\ufeff").rstrip("\x1a")
