"""Counts the pieces of work that this process has finished, so that a slow worker can be told from a stuck one."""

_done = 0


def note() -> None:
    global _done
    _done += 1


def count() -> int:
    return _done
