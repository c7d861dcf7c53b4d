"""Keeps a command going when its terminal has closed, after which every write to that fails."""

import errno
import io
import sys
from typing import Any, TextIO


class _Terminal(io.FileIO):
    """A terminal's file, which discards what is written once it has hung up."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return len(data)


def outlive_terminal() -> None:
    sys.stdout, sys.stderr = _lasting(sys.stdout), _lasting(sys.stderr)


def _lasting(stream: TextIO) -> TextIO:
    if not (stream and stream.isatty()):
        return stream
    file = io.BufferedWriter(_Terminal(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)
