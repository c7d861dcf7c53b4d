"""Opens a CSV or text source in the encoding that `--encoding` names, and describes text that isn't in it."""

from pathlib import Path
from typing import TextIO

from rnowflow.errors import Refused
from rnowflow.utils.textfiles import open_text

ENCODING_FIX = (
    "save the file as UTF-8, or name its encoding: --encoding cp1252 for Excel's plain CSV in Western languages, "
    "or another such as cp1251, shift_jis, gbk or utf-16-le"
)


def open_source(path: Path, name: str, encoding: str | None) -> TextIO:
    """Open a file in `encoding`, or else as Unicode. Refuse it at once if it can't be in that encoding."""
    try:
        with open_text(path, encoding) as file:
            start = file.read(4096)
    except LookupError:
        raise Refused(f"there is no encoding {encoding!r}", "name one such as cp1252 or shift_jis") from None
    except UnicodeError as error:  # UTF-16 and UTF-32 report a missing BOM without calling the error handler
        raise Refused(f"the file is not in the encoding {encoding}: {error}", ENCODING_FIX, name) from None
    if "\0" in start and not encoding:  # UTF-16 without a BOM can be valid UTF-8, as Cyrillic text is
        raise Refused("the file has NUL bytes, so it is not UTF-8 text", ENCODING_FIX, name)
    return open_text(path, encoding)


def undecodable_cause(subject: str, file: TextIO) -> str:
    return f"{subject} has bytes that are not valid in the encoding {file.encoding.removesuffix('-sig')}"
