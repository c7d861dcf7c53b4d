"""Cuts a plain text file into rows for midtraining."""

from collections.abc import Iterator
from typing import TextIO

from rnowflow.errors import Refused
from rnowflow.utils.textfiles import UNDECODABLE

ROW_CHARACTERS = 16_000


def read_document(file: TextIO, name: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield pieces of the text with their first lines. Each ends at a paragraph, a line or a word if it can."""
    line, text = 1, ""
    while text := text + file.read(ROW_CHARACTERS + 1 - len(text)):
        end = len(text)
        if end > ROW_CHARACTERS:
            breaks = (text.rfind(mark, ROW_CHARACTERS // 2) for mark in ("\n\n", "\n", " "))
            end = next((at for at in breaks if at > 0), ROW_CHARACTERS)
        piece, text = text[:end], text[end:]
        if bad := UNDECODABLE.search(piece):
            fix = "save it as UTF-8, or name its encoding with --encoding"
            raise Refused(
                "has bytes that are not in its encoding", fix, name, line + piece.count("\n", 0, bad.start())
            )
        if trimmed := piece.strip("\n\ufeff\x1a").rstrip():
            yield line, {"text": trimmed}
        line += piece.count("\n")
