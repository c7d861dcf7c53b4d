"""Counts the pieces of work that this process has finished, so that a slow worker can be told from a stuck one."""

from contextlib import suppress

import psutil

_TRAFFIC_UNIT = 2**24  # in bytes, and far more than an idle worker logs

_done = 0


def note() -> None:
    """Record that one piece of work has finished."""
    global _done
    _done += 1


def count() -> int:
    return _done


def disk_traffic() -> int:
    """Return a number that grows while this process or its children download or read large files."""
    process, total = psutil.Process(), 0
    for member in (process, *process.children()):
        with suppress(psutil.Error, AttributeError, ValueError):  # macOS has no such counters
            counters = member.io_counters()
            total += counters.read_bytes + counters.write_chars
    return total // _TRAFFIC_UNIT
