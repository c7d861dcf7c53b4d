"""Runs a command until it exits or this process's stdin closes, and then kills all its descendants.

Killing a command therefore needs no new process, which a box at its limits couldn't start. The command's input
passes through this process, so that the end of stdin is noticed even when the command has stopped reading.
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
    """Block `fallocate` with seccomp, since one call can fill the disk before the host next checks the quota.

    The call fails as it does on a file system without it, so `posix_fallocate` and most programs write zeros.
    """
    with suppress(ImportError, OSError, KeyError):
        import ctypes

        instructions = [
            (0x20, 0, 0, 0),  # load the system call's number
            (0x15, 0, 1, FALLOCATE[os.uname().machine]),  # skip the next instruction unless it is fallocate
            (0x06, 0, 0, 0x50000 | errno.EOPNOTSUPP),  # return SECCOMP_RET_ERRNO
            (0x06, 0, 0, 0x7FFF0000),  # return SECCOMP_RET_ALLOW
        ]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *fields) for fields in instructions))
        program = struct.pack("HP", len(instructions), ctypes.addressof(code))
        ctypes.CDLL(None).prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), program)


def launch(command: list[str]) -> tuple[int, int]:
    """Start the command. Return its pid and the pipe to its stdin."""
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


def forward_stdin(child: int, pipe: int, signals: int) -> None:
    """Copy stdin to the child until stdin closes, the child exits or SIGTERM arrives."""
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
    """Reap exited children, and return whether `child` was among them."""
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
    pids = [os.getpid()]
    for pid in pids:
        pids += children.pop(pid, [])
    return pids[1:]


def kill_descendants(group: int) -> None:
    """Kill every descendant. This process adopts orphans, so all are gone once it has no children."""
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
        forward_stdin(child, pipe, signals)
    finally:
        kill_descendants(child)


if __name__ == "__main__":
    main()
