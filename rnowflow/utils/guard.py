"""The script that `processes.guarded` starts. It runs for every worker, so it imports as little as it can.

    guard.py LIFELINE COMMAND...     fork a guard that kills this process group, and then become COMMAND
    guard.py LIFELINE --tie PID...   kill these processes

Either kill happens when the pipe LIFELINE closes.
"""

import os
import sys

_SIGKILL = 9


def launch(lifeline: int, command: list[str]) -> None:
    if os.fork() == 0:
        os.closerange(0, 3)
        os.read(lifeline, 1)
        os.killpg(0, _SIGKILL)
    os.close(lifeline)
    os.execv(command[0], command)


def watch_over(lifeline: int, pids: list[int]) -> None:
    import signal
    from contextlib import suppress

    os.closerange(0, 3)
    handles = []  # unlike a pid, a pidfd never comes to mean another process
    for pid in pids:
        with suppress(OSError, AttributeError):
            handles.append(os.pidfd_open(pid))
    os.read(lifeline, 1)
    for handle in handles:
        with suppress(OSError):
            signal.pidfd_send_signal(handle, _SIGKILL)


if __name__ == "__main__":
    if sys.argv[2] == "--tie":
        watch_over(int(sys.argv[1]), list(map(int, sys.argv[3:])))
    else:
        launch(int(sys.argv[1]), sys.argv[2:])
