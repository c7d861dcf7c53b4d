"""Starts children that can't outlive this process, even when it is killed with SIGKILL.

Each child leads a process group, which also holds a guard. The guard waits on a pipe whose only writer is
this process, and kills the group when the pipe closes. Run as a script, this file is that launcher.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any


def guarded(command: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the argument list and the `Popen` options that start `command` under a guard."""
    lifeline, _ = _lifeline()
    launcher = [sys.executable, "-I", "-S", __file__, str(lifeline)]
    return [*launcher, *command], {"pass_fds": [lifeline], "start_new_session": True}


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


@contextmanager
def running(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """Start a guarded child, and kill it with all its descendants when the block ends."""
    arguments, guard = guarded(command)
    with subprocess.Popen(arguments, text=True, errors="replace", **guard, **options) as child:
        try:
            yield child
        finally:
            kill_group(child.pid)


@contextmanager
def tied(pids: Sequence[int]) -> Iterator[None]:
    """Kill these processes, which a library has started, if this process dies within the block."""
    arguments, guard = guarded(["--tie", *map(str, pids)])
    with subprocess.Popen(arguments, **guard) as child:
        try:
            yield
        finally:
            child.kill()


@cache
def _lifeline() -> tuple[int, int]:
    return os.pipe()


def _launch(lifeline: int, command: list[str]) -> None:
    if os.fork() == 0:
        os.closerange(0, 3)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)
    os.execv(command[0], command)


def _watch_over(lifeline: int, pids: list[int]) -> None:
    os.closerange(0, 3)
    handles = []  # unlike a pid, a pidfd never comes to mean another process
    for pid in pids:
        with suppress(OSError, AttributeError):
            handles.append(os.pidfd_open(pid))
    os.read(lifeline, 1)
    for handle in handles:
        with suppress(OSError):
            signal.pidfd_send_signal(handle, signal.SIGKILL)


if __name__ == "__main__":
    if sys.argv[2] == "--tie":
        _watch_over(int(sys.argv[1]), list(map(int, sys.argv[3:])))
    else:
        _launch(int(sys.argv[1]), sys.argv[2:])
