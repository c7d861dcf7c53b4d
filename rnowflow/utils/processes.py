"""Starts children that can't outlive this process, even when it is killed with SIGKILL.

Each child leads a process group, which also holds a guard. The guard waits on a pipe whose only writer is
this process, and kills the group when the pipe closes.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from rnowflow.utils import guard


def guarded(command: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the argument list and the `Popen` options that start `command` under a guard."""
    lifeline, _ = _lifeline()
    launcher = [sys.executable, "-I", "-S", guard.__file__, str(lifeline)]
    return [*launcher, *command], {"pass_fds": [lifeline], "start_new_session": True}


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


@contextmanager
def running(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """Start a guarded child, and kill it with all its descendants when the block ends."""
    arguments, guard_options = guarded(command)
    with subprocess.Popen(arguments, text=True, errors="replace", **guard_options, **options) as child:
        try:
            yield child
        finally:
            kill_group(child.pid)


@contextmanager
def tied(pids: Sequence[int]) -> Iterator[None]:
    """Kill these processes, which a library has started, if this process dies within the block."""
    arguments, guard_options = guarded(["--tie", *map(str, pids)])
    with subprocess.Popen(arguments, **guard_options) as child:
        try:
            yield
        finally:
            child.kill()


@cache
def _lifeline() -> tuple[int, int]:
    return os.pipe()
