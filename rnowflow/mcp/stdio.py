"""Connects to an MCP server that runs as a child process.

This replaces the SDK's `stdio_client`, which can't pass its child the pipe that `utils.processes.guarded` needs,
so the server and its descendants would outlive a killed trainer. It also buffers a line of any length, and drops
the server's stray prints, which belong in the run's log.
"""

import asyncio
import logging
import os
import shutil
from asyncio.subprocess import PIPE, Process
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import Client, types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from rnowflow.errors import Unavailable
from rnowflow.mcp.session import MAX_BYTES, Session, make_client
from rnowflow.utils.processes import guarded, kill_group

output_log = logging.getLogger("rnowflow.output")

_GRACE_SECONDS = 2


def connect_stdio(
    command: list[str], folder: Path, python: str, variables: Mapping[str, str], session: Session
) -> Client:
    """Return a client that starts the server. It gets `variables`, and only the SDK's few default ones besides."""
    environment = {**get_default_environment(), **variables}
    # The programs that requirements.txt installs are in the same folder as its Python.
    environment["PATH"] = os.pathsep.join([str(Path(python).parent), environment.get("PATH", os.defpath)])
    name = python if command[0] == "python" else command[0]
    program = shutil.which(folder.absolute() / name if os.sep in name else name, path=environment["PATH"])
    if program is None:
        raise Unavailable(f"there is no program {name}; install it, or give its path")
    session.crashable = True
    return make_client(_transport([str(program), *command[1:]], folder, environment, session))


@asynccontextmanager
async def _transport(
    command: list[str], folder: Path, environment: dict[str, str], session: Session
) -> AsyncIterator[Any]:
    (program, *arguments), guard = guarded(command)
    pipes: dict[str, Any] = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "limit": MAX_BYTES}
    with anyio.CancelScope(shield=True):
        process = await asyncio.create_subprocess_exec(
            program, *arguments, cwd=folder, env=environment, **pipes, **guard
        )
    server = _ServerProcess(process, session)
    to_client, incoming = anyio.create_memory_object_stream[SessionMessage]()
    outgoing, from_client = anyio.create_memory_object_stream[SessionMessage]()
    try:
        with to_client, incoming, outgoing, from_client:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(server.read, to_client)
                tasks.start_soon(server.write, from_client)
                yield incoming, outgoing
                tasks.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await server.stop()


class _ServerProcess:
    """Moves messages between the SDK's streams and a server process's pipes."""

    def __init__(self, process: Process, session: Session) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        assert process.stderr is not None
        self._process, self._session = process, session
        self._stdin, self._stdout = process.stdin, process.stdout
        self._last_lines: deque[str] = deque(maxlen=8)
        self._relay = asyncio.create_task(self._relay_output(process.stderr))

    async def read(self, to_client: MemoryObjectSendStream[SessionMessage]) -> None:
        try:
            while line := await self._stdout.readline():
                if message := _parse(line):
                    await to_client.send(SessionMessage(message))
                else:
                    self._log(line)  # a stray print
        except ValueError:
            self._session.end(f"it sent a message of more than {MAX_BYTES // 2**20} MiB")
        except anyio.BrokenResourceError:
            pass
        else:
            await asyncio.wait([self._relay], timeout=0.5)
            self._session.end("\n".join(["its process ended", *self._last_lines]))

    async def write(self, from_client: MemoryObjectReceiveStream[SessionMessage]) -> None:
        async for outgoing in from_client:
            line = outgoing.message.model_dump_json(by_alias=True, exclude_unset=True)
            self._stdin.write(line.encode() + b"\n")
            with suppress(ConnectionError):  # `read` reports that the process has ended
                await self._stdin.drain()

    async def stop(self) -> None:
        """Ask the server to exit by closing its input, and kill whatever is left after a grace period."""
        self._stdin.close()
        try:
            with anyio.move_on_after(_GRACE_SECONDS):
                while await self._stdout.read(2**16):
                    pass
        finally:
            kill_group(self._process.pid)
        # A descendant that left the group may hold the pipes open forever.
        with anyio.move_on_after(_GRACE_SECONDS):
            await asyncio.gather(self._process.wait(), self._relay)

    async def _relay_output(self, output: asyncio.StreamReader) -> None:
        while not output.at_eof():
            with suppress(ValueError):  # a line that is longer than the limit
                self._log(await output.readline())

    def _log(self, line: bytes) -> None:
        """Log a whole line, so that a secret is never split in two and missed by the redaction."""
        if text := line.decode(errors="replace").rstrip():
            output_log.debug("%s", text)
            if len(text) <= 400:
                self._last_lines.append(text)


def _parse(line: bytes) -> types.JSONRPCMessage | None:
    try:
        return types.jsonrpc_message_adapter.validate_json(line.decode(errors="replace"), by_name=False)
    except ValueError:
        return None
