"""One box, with the workers and the MCP connections that an episode has in it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rnowflow.errors import EpisodeFailed, Unavailable
from rnowflow.interfaces import Box
from rnowflow.project.functions import Functions
from rnowflow.project.load import Project
from rnowflow.types import ToolResult
from rnowflow.usercode.client import ARGUMENTS, UserCodeError, Worker
from rnowflow.utils.clock import Clock

if TYPE_CHECKING:
    from rnowflow.mcp.servers import McpServer

PROJECT_ROOT = Path("/project")
"""Where tracebacks in a box place the project's files. They are never written there."""


class Instance:
    """A box in use. It also decides whether the loss of the box counts against the episode or is an outage.

    Tools and rewards get a worker each, so the rewards' code arrives only when the first is called.
    """

    def __init__(
        self, box: Box, project: Project, secrets: dict[str, str], new_box: Callable[[], Awaitable[Box]]
    ) -> None:
        self._box, self._project, self._secrets, self._new_box = box, project, secrets, new_box
        self._workers: dict[str, Worker] = {}
        self._servers: dict[str, McpServer] = {}
        self._last_user: str | None = None
        """The kind of function that last ran. It is None while nothing of the model's has reached the box."""

    @property
    def is_stale(self) -> bool:
        """Whether something happened to the box while it waited for an episode."""
        return bool(self._box.interruption) or any(worker.has_exited for worker in self._workers.values())

    async def load(self, functions: Functions) -> dict[str, Any]:
        """Start the worker for these functions, and return what it says of them."""
        self._workers[functions.kind] = worker = Worker(await self._box.python(ARGUMENTS))
        sources = functions.shipped(PROJECT_ROOT)
        return await worker.load(sources, folder=None, secrets=self._secrets, kind=functions.kind)

    async def ask(self, request: dict[str, Any], timeout: float, clock: Clock) -> dict[str, Any]:
        functions = self._project.tools if request["do"] == "call" else self._project.rewards
        try:
            if not self._is_loaded(functions):
                await self.load(functions)
            self._last_user = functions.kind
            async with clock.running():
                reply = await self._workers[functions.kind].ask(request, timeout)
        except (UserCodeError, Unavailable):
            if not self._is_loaded(functions):
                await self._raise_if_lost()
            await self._raise_if_full()
            raise
        await self._raise_if_full()
        return reply

    async def call_server(
        self, address: str, name: str, arguments: dict[str, Any], timeout: float, clock: Clock
    ) -> ToolResult:
        from rnowflow.mcp.servers import ServerLost

        server = await self.server(address)
        self._last_user = "tool"
        try:
            async with clock.running():
                result = await server.call(name, arguments, timeout)
        except ServerLost as loss:
            await self._raise_if_lost()
            # The server is this episode's alone, and its box is in order.
            raise EpisodeFailed("the sandbox's MCP server died", str(loss)) from None
        await self._raise_if_full()
        return result

    async def finish(self) -> None:
        """Fail the episode if the box didn't survive its last tool call, which may have returned first."""
        with suppress(Unavailable):  # the episode has no further need of the box
            if self._last_user == "tool":
                await self._raise_if_lost()

    async def server(self, address: str) -> McpServer:
        from rnowflow.mcp.servers import McpServer

        if address not in self._servers:
            self._servers[address] = await McpServer.open(
                address,
                folder=self._project.folder,
                python="python",
                secrets=self._secrets,
                connect=self._box.connect,
                timeout=max(60, self._project.settings.config.rollout.tool_timeout),
            )
        return self._servers[address]

    async def close(self) -> None:
        try:
            await asyncio.gather(*(server.close() for server in self._servers.values()))
        finally:
            await self._box.close()

    def _is_loaded(self, functions: Functions) -> bool:
        return functions.kind in self._workers and self._workers[functions.kind].alive

    async def _raise_if_full(self) -> None:
        if overflow := await self._box.overflow():
            if not self._last_user:
                raise Unavailable(f"its sandbox was full before it was used: {overflow}")
            raise EpisodeFailed("the sandbox's disk was filled", overflow)

    async def _raise_if_lost(self) -> None:
        """Raise EpisodeFailed if the model's code can have destroyed the box, and Unavailable for an outage."""
        alive = await self._box.alive()
        await self._raise_if_full()
        if not (alive or self._box.interruption):
            await self._prove_that_boxes_work()
        if interruption := self._box.interruption:
            raise Unavailable(f"its sandbox was lost: {interruption}") from None
        if not (alive or self._last_user):
            raise Unavailable("its sandbox was lost before it was used") from None
        if not alive:
            detail = "the code in it ended its main process, or left it unable to start another"
            raise EpisodeFailed("the sandbox was destroyed", detail) from None

    async def _prove_that_boxes_work(self) -> None:
        """Start a new box as a control. If that fails too, the fault lies with the engine or its machine."""
        control = await self._new_box()
        try:
            if not await control.alive():
                raise Unavailable("its sandbox was lost, and a new one doesn't work either")
        finally:
            await control.close()
