"""Cuts a plain text file into rows for midtraining."""

from collections.abc import Iterator
from typing import TextIO

from rnowflow.data.encodings import ENCODING_FIX, undecodable_cause
from rnowflow.errors import Refused
from rnowflow.utils.textfiles import UNDECODABLE

ROW_CHARACTERS = 16_000


def read_document(file: TextIO, name: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield chunks with their line numbers. A chunk ends at a paragraph, a line or a word where possible."""
    line, text = 1, ""
    while text := text + file.read(ROW_CHARACTERS + 1 - len(text)):
        end = len(text)
        if end > ROW_CHARACTERS:
            breaks = (text.rfind(separator, ROW_CHARACTERS // 2) for separator in ("\n\n", "\n", " "))
            end = next((offset for offset in breaks if offset > 0), ROW_CHARACTERS)
        chunk, text = text[:end], text[end:]
        if undecodable := UNDECODABLE.search(chunk):
            line += chunk.count("\n", 0, undecodable.start())
            raise Refused(undecodable_cause("the line", file), ENCODING_FIX, name, line)
        if trimmed := chunk.strip("\n\ufeff\x1a").rstrip():
            yield line, {"text": trimmed}
        line += chunk.count("\n")
