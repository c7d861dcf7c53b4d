"""An MCP server that is a child process. The SDK's own transport would leave it running if we were killed."""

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
from rnowflow.mcp.session import MAX_BYTES, Session, client_on
from rnowflow.utils.processes import guarded, kill_group

output_log = logging.getLogger("rnowflow.output")

_GRACE_SECONDS = 2


def connect_stdio(
    command: list[str], folder: Path, python: str, variables: Mapping[str, str], session: Session
) -> Client:
    """The server gets `variables`, and of this process's environment only the few that the SDK passes on."""
    environment = {**get_default_environment(), **variables}
    # The programs that requirements.txt installs lie beside its Python.
    environment["PATH"] = os.pathsep.join([str(Path(python).parent), environment.get("PATH", os.defpath)])
    name = python if command[0] == "python" else command[0]
    program = shutil.which(folder.absolute() / name if os.sep in name else name, path=environment["PATH"])
    if program is None:
        raise Unavailable(f"there is no program {name}; install it, or give its path")
    session.fragile = True
    return client_on(_transport([str(program), *command[1:]], folder, environment, session))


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
    child = _Child(process, session)
    deliver, incoming = anyio.create_memory_object_stream[SessionMessage]()
    outgoing, collect = anyio.create_memory_object_stream[SessionMessage]()
    try:
        with deliver, incoming, outgoing, collect:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(child.read, deliver)
                tasks.start_soon(child.write, collect)
                yield incoming, outgoing
                tasks.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await child.stop()


class _Child:
    def __init__(self, process: Process, session: Session) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        assert process.stderr is not None
        self._process, self._session = process, session
        self._stdin, self._stdout = process.stdin, process.stdout
        self._last_words: deque[str] = deque(maxlen=8)
        self._relay = asyncio.create_task(self._relay_output(process.stderr))

    async def read(self, deliver: MemoryObjectSendStream[SessionMessage]) -> None:
        try:
            while line := await self._stdout.readline():
                if message := _parse(line):
                    await deliver.send(SessionMessage(message))
                else:
                    self._log(line)  # a stray print
        except ValueError:
            self._session.end(f"it sent a message of more than {MAX_BYTES // 2**20} MiB")
        except anyio.BrokenResourceError:
            pass
        else:
            await asyncio.wait([self._relay], timeout=0.5)
            self._session.end("\n".join(["its process ended", *self._last_words]))

    async def write(self, collect: MemoryObjectReceiveStream[SessionMessage]) -> None:
        async for outgoing in collect:
            self._stdin.write(outgoing.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
            with suppress(ConnectionError):  # `read` reports its end
                await self._stdin.drain()

    async def stop(self) -> None:
        """The end of its input asks it to exit. Whatever is left of it after that is killed."""
        self._stdin.close()
        try:
            with anyio.move_on_after(_GRACE_SECONDS):
                while await self._stdout.read(2**16):
                    pass
        finally:
            kill_group(self._process.pid)
        # A descendant that left the group may hold the pipes open for ever.
        with anyio.move_on_after(_GRACE_SECONDS):
            await asyncio.gather(self._process.wait(), self._relay)

    async def _relay_output(self, output: asyncio.StreamReader) -> None:
        while not output.at_eof():
            with suppress(ValueError):  # a line past the limit
                self._log(await output.readline())

    def _log(self, line: bytes) -> None:
        """In whole lines, so that a secret is never split in two."""
        if text := line.decode(errors="replace").rstrip():
            output_log.debug("%s", text)
            if len(text) <= 400:
                self._last_words.append(text)


def _parse(line: bytes) -> types.JSONRPCMessage | None:
    try:
        return types.jsonrpc_message_adapter.validate_json(line.decode(errors="replace"), by_name=False)
    except ValueError:
        return None
