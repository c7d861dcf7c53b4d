"""Connects stdin and stdout to a loopback port. It first writes `+` if it connected, or `-` if nothing listens."""

from __future__ import annotations

import os
import socket
import sys
import threading
from contextlib import suppress


def connect(port: int) -> socket.socket | None:
    for address in ("127.0.0.1", "::1"):
        with suppress(OSError):
            return socket.create_connection((address, port))
    return None


def forward_stdin(server: socket.socket) -> None:
    with suppress(OSError):
        for data in iter(lambda: os.read(0, 2**16), b""):
            server.sendall(data)
        server.shutdown(socket.SHUT_WR)


def main() -> None:
    server = connect(int(sys.argv[1]))
    os.write(1, b"+" if server else b"-")
    if server:
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=forward_stdin, args=[server], daemon=True).start()
        with suppress(OSError):
            for data in iter(lambda: server.recv(2**16), b""):
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
