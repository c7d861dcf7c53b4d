"""The Engine API's exec stream: an HTTP upgrade, followed by raw input one way and framed output the other.

The Docker SDK's own exec socket is blocking, and can lose output that arrives with the response's headers.
"""

import asyncio
import struct
from contextlib import suppress

from rnowflow.api import Unavailable
from rnowflow_plugins.sandboxes.streams import Output

_FRAME = struct.Struct(">BxxxL")  # the stream's number, and the payload's size
_STDOUT = 1


class Attachment(Output):
    """The protocol of one exec connection. It splits Docker's multiplexed frames into stdout and stderr."""

    def __init__(self) -> None:
        super().__init__()
        self._received = bytearray()
        self._status = b""
        self._responded = asyncio.Event()

    async def upgrade(self, writer: asyncio.StreamWriter, path: str) -> None:
        body = '{"Detach": false, "Tty": false}'
        headers = ["Host: docker", "Connection: Upgrade", "Upgrade: tcp", "Content-Type: application/json"]
        lines = [f"POST {path} HTTP/1.1", *headers, f"Content-Length: {len(body)}", "", body]
        writer.write("\r\n".join(lines).encode())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._responded.wait(), 120)
        if not self._upgraded:
            response = (self._status + b" " + self._received).decode(errors="replace").strip()
            raise Unavailable(f"Docker could not start a process in the sandbox: {response or 'no response'}")

    @property
    def _upgraded(self) -> bool:
        return self._status.startswith(b"HTTP/1.1 101")

    def data_received(self, data: bytes) -> None:
        self._received += data
        if not self._status and (end := self._received.find(b"\r\n\r\n")) >= 0:
            self._status = bytes(self._received).partition(b"\r\n")[0]
            del self._received[: end + 4]
            self._responded.set()
        while self._upgraded and len(self._received) >= _FRAME.size:
            stream, size = _FRAME.unpack_from(self._received)
            if len(self._received) < (end := _FRAME.size + size):
                return
            payload = bytes(self._received[_FRAME.size : end])
            del self._received[:end]
            if stream == _STDOUT:
                super().data_received(payload)
            else:
                self.stderr_received(payload)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._responded.set()
