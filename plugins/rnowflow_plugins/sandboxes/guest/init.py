"""PID 1 of a bubblewrap box. It starts commands for the host, and exits when the host disconnects.

Its stdin is a packet socket. Each packet is a JSON request that carries the command's stdin, stdout and stderr.
Its arguments are the box's writable folders. It sends their descriptors to the host, which measures their usage.
"""

from __future__ import annotations

import json
import os
import resource
import signal
import socket
import sys


def exec_request(packet: bytes, streams: list[int]) -> None:
    request = json.loads(packet)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    for ignored in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    for limit, wanted in request["limits"]:
        ceiling = resource.getrlimit(limit)[1]
        value = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
        resource.setrlimit(limit, (value, value))
    os.execvpe(request["command"][0], request["command"], request["environment"])


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 gets no signal from the box unless it has a handler
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps exited children
    host = socket.socket(fileno=0)
    folders = [os.open(folder, os.O_RDONLY) for folder in sys.argv[1:]]
    socket.send_fds(host, [b"ready"], folders)
    while True:
        packet, streams, _, _ = socket.recv_fds(host, 2**18, 3)
        if not packet:
            return
        if os.fork() == 0:
            try:
                exec_request(packet, streams)
            except (OSError, ValueError) as error:
                os.write(2, str(error).encode())
            finally:
                os._exit(127)
        for stream in streams:
            os.close(stream)


if __name__ == "__main__":
    main()
