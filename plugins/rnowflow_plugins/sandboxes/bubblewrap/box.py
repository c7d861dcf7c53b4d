"""A box that is a set of namespaces around guest/init.py."""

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
from rnowflow_plugins.sandboxes.box import PATIENCE, CommandBox
from rnowflow_plugins.sandboxes.bubblewrap.disk import used_bytes
from rnowflow_plugins.sandboxes.bubblewrap.isolation import WORKDIR, WRITABLE
from rnowflow_plugins.sandboxes.guest import guest_program
from rnowflow_plugins.sandboxes.quota import Disk
from rnowflow_plugins.sandboxes.streams import Command, Output


@dataclass(frozen=True)
class Blueprint:
    """What all boxes share."""

    bwrap: list[str]
    python: Path
    """The environment's folder."""
    rlimits: list[tuple[int, int]]
    disk: Disk


class BubblewrapBox(CommandBox):
    def __init__(self, image: str, blueprint: Blueprint, environment: Mapping[str, str]) -> None:
        super().__init__(image, {"python": str(blueprint.python / "bin/python")}, blueprint.disk)
        self._blueprint = blueprint
        path = f"{blueprint.python}/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
        self._environment = {"PATH": path, "HOME": WORKDIR, "LANG": "C.UTF-8", **environment}
        self._control, self._far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        self._process: subprocess.Popen[bytes] | None = None
        self._folders: list[int] = []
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
            # Not asyncio's subprocess, which on Python 3.11 waits for each child in a thread.
            with self._far_end:
                far_end = self._far_end.fileno()
                self._process = subprocess.Popen(
                    [*self._blueprint.bwrap, "--chdir", WORKDIR, *init],
                    env=environment,
                    stdin=far_end,
                    stdout=far_end,
                    stderr=far_end,
                    start_new_session=True,
                )
            said = b""
            async with asyncio.timeout(PATIENCE):
                while packet := await self._receive():
                    if packet == b"ready":
                        return
                    said += packet
        except OSError as error:
            raise Unavailable(f"bubblewrap did not start: {error!r}") from error
        raise Unavailable(f"bubblewrap did not start: {said.decode(errors='replace').strip()}")

    async def _receive(self) -> bytes:
        """The next packet from the box. The descriptors that come with it are its writable folders."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(descriptor := self._control.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(descriptor)
        packet, folders, _, _ = socket.recv_fds(self._control, 4096, len(WRITABLE))
        self._folders += folders
        return packet

    async def _disk_use(self) -> int:
        return used_bytes(self._folders)

    async def _spawn(self, command: Sequence[str], environment: Mapping[str, str]) -> Command:
        request = {
            "command": list(command),
            "environment": self._environment | dict(environment),
            "limits": self._blueprint.rlimits,
        }
        loop, output = asyncio.get_running_loop(), Output()
        try:
            with ExitStack() as on_failure:
                stdin, stdout, stderr = map(on_failure.enter_context, self._request(json.dumps(request).encode()))
                on_failure.callback((await loop.connect_read_pipe(lambda: _Stderr(output), stderr))[0].close)
                on_failure.callback((await loop.connect_read_pipe(lambda: output, stdout))[0].close)
                flow = asyncio.StreamReaderProtocol(asyncio.StreamReader())
                transport, _ = await loop.connect_write_pipe(lambda: flow, stdin)
                on_failure.pop_all()
        except OSError as error:
            raise Unavailable(f"the sandbox can't start a process: {error}") from error
        return Command(asyncio.StreamWriter(transport, flow, None, loop), output)

    def _request(self, packet: bytes) -> list[FileIO]:
        """This side's ends of the command's three streams."""
        with ExitStack() as theirs, ExitStack() as ours:
            near, far = [], []
            for mode in "wrr":
                read_end, write_end = os.pipe()
                mine, other = (write_end, read_end) if mode == "w" else (read_end, write_end)
                theirs.callback(os.close, other)
                near.append(ours.enter_context(FileIO(mine, mode)))
                far.append(other)
            socket.send_fds(self._control, [packet], far)
            ours.pop_all()
        return near

    async def _remove(self) -> None:
        self._far_end.close()
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        if self._process:
            # bwrap exits once the box is empty. Killing it while it is still setting up could strand its child.
            with suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE):
                    while self._process.poll() is None:
                        await asyncio.sleep(0.005)
            self._process.kill()
            self._process.wait()
        self._control.close()
        while self._folders:  # they keep the files in memory
            os.close(self._folders.pop())


class _Stderr(asyncio.Protocol):
    def __init__(self, output: Output) -> None:
        self._output = output

    def data_received(self, data: bytes) -> None:
        self._output.stderr_received(data)
