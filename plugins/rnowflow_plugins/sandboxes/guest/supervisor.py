"""Runs a command until it exits or this process's input ends, and then kills all that it started.

So ending a process needs no new one, which a box at its limits couldn't start. The input passes through here
because its end must be seen even when the command has stopped reading.
"""

from __future__ import annotations

import errno
import os
import select
import signal
import struct
import sys
import time
from contextlib import suppress

PR_SET_PDEATHSIG, PR_SET_SECCOMP, PR_SET_CHILD_SUBREAPER = 1, 22, 36
SECCOMP_MODE_FILTER = 2
FALLOCATE = {"x86_64": 285, "aarch64": 47, "riscv64": 47, "ppc64le": 309}


def prctl(option: int, value: int) -> None:
    with suppress(ImportError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def deny_fallocate() -> None:
    """It can claim a whole disk before the host's next look at the quota.

    It fails as on a file system that lacks it, so `posix_fallocate` and most programs write zeros instead.
    """
    with suppress(ImportError, OSError, KeyError):
        import ctypes

        instructions = [
            (0x20, 0, 0, 0),  # load the system call's number
            (0x15, 0, 1, FALLOCATE[os.uname().machine]),  # skip one unless it is equal
            (0x06, 0, 0, 0x50000 | errno.EOPNOTSUPP),  # return SECCOMP_RET_ERRNO
            (0x06, 0, 0, 0x7FFF0000),  # return SECCOMP_RET_ALLOW
        ]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *fields) for fields in instructions))
        program = struct.pack("HP", len(instructions), ctypes.addressof(code))
        ctypes.CDLL(None).prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), program)


def launch(command: list[str]) -> tuple[int, int]:
    """The child, and the pipe to its input."""
    read_end, write_end = os.pipe()
    child = os.fork()
    if child == 0:
        os.setsid()
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(read_end, 0)
        os.execv(command[0], command)
    os.close(read_end)
    os.set_blocking(write_end, False)
    return child, write_end


def feed(child: int, pipe: int, signals: int) -> None:
    pending = bytearray()
    while True:
        readable, writable, _ = select.select([0, signals], [pipe] if pending else [], [])
        if signals in readable and (signal.SIGTERM in os.read(signals, 4096) or has_exited(child)):
            return
        if 0 in readable:
            data = os.read(0, 2**16)
            if not data:
                return
            pending += data
        if writable:
            try:
                del pending[: os.write(pipe, pending)]
            except BrokenPipeError:
                pending.clear()


def has_exited(child: int) -> bool:
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == child and os.WIFSIGNALED(status):
            os.write(2, b"\nKilled by signal %d\n" % os.WTERMSIG(status))
        if pid in (0, child):
            return pid == child


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:  # noqa: PTH123
            children.setdefault(int(stat.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


def kill_descendants(group: int) -> None:
    """Orphans become this process's children, so once it has none, all are gone."""
    with suppress(ChildProcessError):
        while True:
            for pid in [-group, *descendants()]:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.001)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def main() -> None:
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    deny_fallocate()
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    child, pipe = launch(sys.argv[1:])
    try:
        feed(child, pipe, signals)
    finally:
        kill_descendants(child)


if __name__ == "__main__":
    main()
