"""The tools of one MCP server. Importing the SDK is slow, so import this module only when there is a server."""

import asyncio
import base64
import json
import logging
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

import anyio
from mcp import InputRequiredRoundsExceededError, MCPError, types

from rnowflow.errors import Refused, Unavailable
from rnowflow.redaction import redact
from rnowflow.tools import addresses
from rnowflow.tools.mcp_http import Connect, connect_http, is_passing
from rnowflow.tools.mcp_session import Reach, Session, is_loss
from rnowflow.tools.mcp_stdio import connect_stdio
from rnowflow.tools.results import MAX_IMAGES, ToolResult
from rnowflow.types import ToolSchema

# They log whole URLs and messages, to handlers that don't redact. What matters of it is in our errors.
for _library in ("mcp", "client", "httpx2", "httpcore2"):
    logging.getLogger(_library).setLevel(logging.CRITICAL + 1)


class McpServer:
    """Its methods may be called from any task, and any number of calls may be in flight."""

    tools: dict[str, ToolSchema]

    def __init__(self, label: str, start: Callable[[], Session], keys: list[str]) -> None:
        self.label = label
        self._start, self._keys = start, keys
        self._sessions = [start()]
        """The last is the one in use. Those before it were lost, and end with their last call."""
        self._closed = False

    @classmethod
    async def open(
        cls,
        address: str,
        *,
        folder: Path,
        python: str,
        secrets: Mapping[str, str],
        connect: Connect | None = None,
        timeout: float = 60,
    ) -> Self:
        """With `connect`, the server is in a sandbox, and has `timeout` seconds to start listening."""
        if fault := addresses.address_fault(address, secrets):
            raise Refused(*fault)
        label = redact(addresses.label_of(address))
        keys = list(secrets.values())
        if address.strip().startswith(addresses.STDIO):
            reach: Reach = partial(connect_stdio, addresses.command_of(address, secrets), folder, python, secrets)
        else:
            url = addresses.url_of(address, secrets)
            if connect is None and urlsplit(url).hostname == "localhost":
                cause = f"the MCP server {label} is inside a sandbox, and there is none"
                raise Refused(cause, "give the entry a `docker` image, or write 127.0.0.1 for this machine")
            reach = partial(connect_http, url, connect)
            keys += [value for _, value in parse_qsl(urlsplit(url).query)]

        server = cls(label, partial(Session, reach, timeout), keys)
        try:
            server.tools = {tool.name: _schema(tool) for tool in (await server._ready(server._sessions[0]))}
        except BaseException:
            await server.close()
            raise
        return server

    async def call(self, name: str, arguments: dict[str, Any], timeout: float) -> ToolResult:
        """Raises Unavailable if the server is lost, and the next call connects again."""
        try:
            # What the transport can't encode would end the session, with the calls of other episodes.
            json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            return ToolResult(f"The arguments are not valid JSON: {error}", failed=True)

        session = self._session()
        await self._ready(session)
        try:
            with session.in_use() as client, anyio.fail_after(timeout):
                return _result(await client.call_tool(name, arguments))
        except TimeoutError:
            return ToolResult(f"The tool {name} timed out after {timeout:g} s.", failed=True)
        except (MCPError, InputRequiredRoundsExceededError, ValueError, RuntimeError) as error:
            if not is_loss(error):
                return ToolResult(f"The tool {name} failed: {self._scrubbed(str(error))}", failed=True)
            if not is_passing(error):
                session.retire()
            raise self._unavailable("was lost", session.explain(error)) from None

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(session.close() for session in self._sessions))

    def _session(self) -> Session:
        if self._closed:
            raise Unavailable(f"the MCP server {self.label} is closed")
        if self._sessions[-1].retired:
            self._sessions = [*(session for session in self._sessions if not session.ended), self._start()]
        return self._sessions[-1]

    async def _ready(self, session: Session) -> list[types.Tool]:
        await session.settled.wait()
        if session.tools is None:
            raise session.refusal or self._unavailable("can't be reached", session.fault or "it was closed")
        return session.tools

    def _unavailable(self, state: str, cause: str) -> Unavailable:
        return Unavailable(f"the MCP server {self.label} {state}: {self._scrubbed(cause)}")

    def _scrubbed(self, text: str) -> str:
        text = text[:100_000]
        for key in self._keys:
            text = text.replace(key, "<secret>") if len(key) >= 8 else text
        return text[:4000]


def _schema(tool: types.Tool) -> ToolSchema:
    parameters = {"type": "object", "properties": {}, **tool.input_schema}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _result(result: types.CallToolResult) -> ToolResult:
    texts: list[str] = []
    images: list[str] = []
    for block in result.content:
        match block.resource if isinstance(block, types.EmbeddedResource) else block:
            case types.TextContent(text=text) | types.TextResourceContents(text=text):
                texts.append(text)
            case types.ResourceLink(name=name, uri=uri):
                texts.append(f"{name}: {uri}")
            case (
                types.ImageContent(data=data, mime_type=kind)
                | types.AudioContent(data=data, mime_type=kind)
                | types.BlobResourceContents(blob=data, mime_type=kind)
            ):
                if len(images) < MAX_IMAGES and (image := _data_url(data, kind or "")):
                    images.append(image)
                else:
                    texts.append(f"[{kind or 'binary'} content that can't be shown]")
    if not texts and result.structured_content is not None:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return ToolResult("\n".join(texts), tuple(images), result.is_error)


def _data_url(data: str, kind: str) -> str | None:
    data = "".join(data.split())
    try:
        is_image = re.fullmatch(r"image/(?!svg)[\w.+-]+", kind) and base64.b64decode(data, validate=True)
    except ValueError:
        return None
    return f"data:{kind};base64,{data}" if is_image else None
