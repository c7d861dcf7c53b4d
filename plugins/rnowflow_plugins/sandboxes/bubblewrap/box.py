"""The bubblewrap box: a set of Linux namespaces whose first process is guest/init.py."""

import asyncio
import json
import os
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from rnowflow.api import Unavailable
from rnowflow_plugins.sandboxes.box import RESPONSE_TIMEOUT, CommandBox
from rnowflow_plugins.sandboxes.bubblewrap.disk import used_bytes
from rnowflow_plugins.sandboxes.bubblewrap.isolation import WORKDIR, WRITABLE
from rnowflow_plugins.sandboxes.guest import guest_program
from rnowflow_plugins.sandboxes.quota import Disk
from rnowflow_plugins.sandboxes.streams import Command, Output


@dataclass(frozen=True)
class BoxSpec:
    """The settings from which a provider starts all its boxes."""

    bwrap: list[str]
    """The bwrap command with its options."""
    python: Path
    """The folder of the virtual environment that boxes use."""
    rlimits: list[tuple[int, int]]
    disk: Disk


class BubblewrapBox(CommandBox):
    """A box that runs under bwrap. The host asks its init process to start commands, over a Unix socket."""

    def __init__(self, image: str, spec: BoxSpec, environment: Mapping[str, str]) -> None:
        super().__init__(image, {"python": str(spec.python / "bin/python")}, spec.disk)
        self._spec = spec
        path = f"{spec.python}/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
        self._environment = {"PATH": path, "HOME": WORKDIR, "LANG": "C.UTF-8", **environment}
        self._control, self._guest_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        self._process: subprocess.Popen[bytes] | None = None
        self._folder_fds: list[int] = []
        self._interruption: str | None = None

    @property
    def interruption(self) -> str | None:
        # Nothing in the box can signal bwrap, which is outside its namespaces.
        if self._process and not self._closing and (status := self._process.poll() or 0) < 0:
            self._interruption = f"bwrap was killed by signal {-status}"
        return self._interruption

    async def start(self) -> None:
        init, environment = guest_program(self._programs["python"], "init", *WRITABLE)
        try:
            # asyncio's subprocesses would cost a thread for each box on Python 3.11.
            with self._guest_socket:
                guest_fd = self._guest_socket.fileno()
                self._process = subprocess.Popen(
                    [*self._spec.bwrap, "--chdir", WORKDIR, *init],
                    env=environment,
                    stdin=guest_fd,
                    stdout=guest_fd,
                    stderr=guest_fd,
                    start_new_session=True,
                )
            printed = b""
            async with asyncio.timeout(RESPONSE_TIMEOUT):
                while packet := await self._receive():
                    if packet == b"ready":
                        return
                    printed += packet
        except OSError as error:
            raise Unavailable(f"bubblewrap did not start: {error!r}") from error
        raise Unavailable(f"bubblewrap did not start: {printed.decode(errors='replace').strip()}")

    async def _receive(self) -> bytes:
        """Return the next packet from the box, and keep any descriptors of writable folders that come with it."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(descriptor := self._control.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(descriptor)
        packet, folder_fds, _, _ = socket.recv_fds(self._control, 4096, len(WRITABLE))
        self._folder_fds += folder_fds
        return packet

    async def _disk_usage(self) -> int:
        return used_bytes(self._folder_fds)

    async def _spawn(self, command: Sequence[str], environment: Mapping[str, str]) -> Command:
        request = {
            "command": list(command),
            "environment": self._environment | dict(environment),
            "limits": self._spec.rlimits,
        }
        loop, output = asyncio.get_running_loop(), Output()
        try:
            with ExitStack() as on_failure:
                stdin, stdout, stderr = map(
                    on_failure.enter_context, self._send_request(json.dumps(request).encode())
                )
                on_failure.callback(
                    (await loop.connect_read_pipe(lambda: _StderrProtocol(output), stderr))[0].close
                )
                on_failure.callback((await loop.connect_read_pipe(lambda: output, stdout))[0].close)
                stdin_protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
                transport, _ = await loop.connect_write_pipe(lambda: stdin_protocol, stdin)
                on_failure.pop_all()
        except OSError as error:
            raise Unavailable(f"the sandbox can't start a process: {error}") from error
        return Command(asyncio.StreamWriter(transport, stdin_protocol, None, loop), output)

    def _send_request(self, packet: bytes) -> list[FileIO]:
        """Ask the init process to start a command. Return the host's ends of its stdin, stdout and stderr."""
        with ExitStack() as close_always, ExitStack() as close_on_failure:
            host_ends, guest_ends = [], []
            for mode in "wrr":
                read_end, write_end = os.pipe()
                host_end, guest_end = (write_end, read_end) if mode == "w" else (read_end, write_end)
                close_always.callback(os.close, guest_end)
                host_ends.append(close_on_failure.enter_context(FileIO(host_end, mode)))
                guest_ends.append(guest_end)
            socket.send_fds(self._control, [packet], guest_ends)
            close_on_failure.pop_all()
        return host_ends

    async def _remove(self) -> None:
        self._guest_socket.close()
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        if self._process:
            # bwrap exits once the box is empty. Killing it while it is still setting up could strand its child.
            with suppress(TimeoutError):
                async with asyncio.timeout(RESPONSE_TIMEOUT):
                    while self._process.poll() is None:
                        await asyncio.sleep(0.005)
            self._process.kill()
            self._process.wait()
        self._control.close()
        while self._folder_fds:  # an open descriptor would keep the box's tmpfs in memory
            os.close(self._folder_fds.pop())


class _StderrProtocol(asyncio.Protocol):
    def __init__(self, output: Output) -> None:
        self._output = output

    def data_received(self, data: bytes) -> None:
        self._output.stderr_received(data)
