"""Keeps a command running after its terminal has closed, when every write to the terminal fails with EIO."""

import errno
import io
import sys
from typing import Any, TextIO


class _TerminalFile(io.FileIO):
    """A terminal's file, which discards writes after a hang-up."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return len(data)


def ignore_terminal_hangup() -> None:
    """Make stdout and stderr discard their output once their terminal has closed."""
    sys.stdout, sys.stderr = _wrap_terminal(sys.stdout), _wrap_terminal(sys.stderr)


def _wrap_terminal(stream: TextIO) -> TextIO:
    if not (stream and stream.isatty()):
        return stream
    file = io.BufferedWriter(_TerminalFile(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)
