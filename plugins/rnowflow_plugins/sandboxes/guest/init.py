"""Process 1 of a bubblewrap box. It starts what the host asks for, and ends the box when the host hangs up.

Its input is a packet socket. Each packet is a JSON request, and carries the command's three standard streams.
Its arguments are the writable folders, which it hands to the host to be measured.
"""

from __future__ import annotations

import json
import os
import resource
import signal
import socket
import sys


def become(packet: bytes, streams: list[int]) -> None:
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
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # without handlers, no signal from the box reaches its process 1
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps
    host = socket.socket(fileno=0)
    folders = [os.open(folder, os.O_RDONLY) for folder in sys.argv[1:]]
    socket.send_fds(host, [b"ready"], folders)
    while True:
        packet, streams, _, _ = socket.recv_fds(host, 2**18, 3)
        if not packet:
            return
        if os.fork() == 0:
            try:
                become(packet, streams)
            except (OSError, ValueError) as error:
                os.write(2, str(error).encode())
            finally:
                os._exit(127)
        for stream in streams:
            os.close(stream)


if __name__ == "__main__":
    main()
