"""One connection to an MCP server, held by a task of its own.

The SDK's contexts must be left by the task that entered them, last in first out, and a failing transport cancels
that task. In a task of their own, they put no such demands on episodes.
"""

import asyncio
import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Literal

import anyio
from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from rnowflow import __version__
from rnowflow.errors import Refused, Unavailable

MAX_BYTES = 16 * 2**20
"""Of one message from a server, and of its whole list of tools."""

Reach = Callable[["Session"], AbstractAsyncContextManager[Client]]


class Session:
    def __init__(self, reach: Reach, timeout: float) -> None:
        self.settled = asyncio.Event()
        """Set once it has `tools`, or has failed to connect."""
        self.tools: list[types.Tool] | None = None
        self.fault: str | None = None
        """The transport's own account of what is wrong, which says more than the SDK's "Connection closed"."""
        self.refusal: Refused | None = None
        """From a sandbox that offers no way in."""
        self.fragile = False
        """Whether one call may have ended it, by crashing its process or with a result too large to stream."""
        self.retired = False
        self._client: Client | None = None
        self._calls = 0
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self._task = asyncio.create_task(self._hold(reach, timeout))

    async def _hold(self, reach: Reach, timeout: float) -> None:
        try:
            with self._scope:
                async with reach(self) as self._client:
                    self.tools, self.fault = await _list_tools(self._client), None
                    self._scope.deadline = math.inf
                    self.settled.set()
                    await anyio.sleep_forever()
            if not self.retired:
                self.fault = f"it was not ready within {timeout:g} s" + (f"; {self.fault}" if self.fault else "")
        except Exception as error:
            self.fault = self.explain(error)
            self.refusal = error if isinstance(error, Refused) else None
        finally:
            self.retired = True
            self.settled.set()

    @contextmanager
    def in_use(self) -> Iterator[Client]:
        if self._client is None or self._scope.cancel_called or self.ended:
            raise ConnectionClosedError(types.CONNECTION_CLOSED, "Connection closed")
        self._calls += 1
        try:
            yield self._client
        finally:
            self._calls -= 1
            if self.retired:
                self.retire()

    def explain(self, error: BaseException) -> str:
        error = root_cause(error)
        return self.fault or str(error) or type(error).__name__

    def retire(self) -> None:
        """Take no new call, and end after those in flight."""
        self.retired = True
        if not self._calls:
            self._scope.cancel()

    def end(self, fault: str | None = None) -> None:
        """Fail the calls in flight."""
        self.retired, self.fault = True, self.fault or fault
        self._scope.cancel()

    @property
    def ended(self) -> bool:
        return self._task.done()

    async def close(self) -> None:
        self.end()
        await asyncio.wait([self._task])


def client_on(transport: Any, mode: Literal["auto", "legacy"] = "auto") -> Client:
    # An output schema is the server's to write, and checking one can take any time.
    ourselves = types.Implementation(name="rnowflow", version=__version__)
    return Client(transport, mode=mode, client_info=ourselves, cache=None, validate_tool_results=False)


def root_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return (error.__cause__ or error) if isinstance(error, ConnectionClosedError) else error


def is_loss(error: Exception) -> bool:
    """Whether the connection failed, rather than the tool."""
    if isinstance(error, ConnectionClosedError | SessionNotFoundError):
        return True
    # How servers say that they are shutting down, or have forgotten us since a restart.
    farewell = isinstance(error, MCPError) and error.code == types.CONNECTION_CLOSED
    return farewell and re.search(r"^Connection closed$|session ID|not initialized", str(error)) is not None


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor, size = None, 0
    while size <= MAX_BYTES:
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        size += len(page.model_dump_json())
        if not (cursor := page.next_cursor):
            return tools
    raise Unavailable(f"its list of tools is larger than {MAX_BYTES // 2**20} MiB")
