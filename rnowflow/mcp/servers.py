"""The tools of one MCP server. Importing the SDK is slow, so import this module only when there is a server."""

import asyncio
import base64
import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

import anyio
from mcp import InputRequiredRoundsExceededError, MCPError, types

from rnowflow.config import addresses
from rnowflow.errors import Refused, Unavailable
from rnowflow.mcp.http import Connect, connect_http, is_passing
from rnowflow.mcp.session import Reach, Session, is_loss
from rnowflow.mcp.stdio import connect_stdio
from rnowflow.types import MAX_IMAGES, ToolResult, ToolSchema
from rnowflow.utils.credentials import is_secret
from rnowflow.utils.redaction import conceal, redact, register

_MAX_ERROR = 4000

# They log whole URLs and messages, to handlers that don't redact. What matters of it is in our errors.
for _library in ("mcp", "client", "httpx2", "httpcore2"):
    logging.getLogger(_library).setLevel(logging.CRITICAL + 1)


class ServerLost(Unavailable):
    """The connection to a server ended or can't be made, as opposed to a server that asks for patience."""


class McpServer:
    """A client of one MCP server. Any task may call its methods, and any number of calls may be in flight."""

    tools: dict[str, ToolSchema]

    def __init__(self, label: str, start: Callable[[], Session], keys: list[str]) -> None:
        self.label = label
        self._start, self._keys = start, keys
        self._trying_alone = asyncio.Semaphore(4)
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
        register(secrets)
        label = redact(addresses.label_of(address))
        keys: list[str] = []
        if address.strip().startswith(addresses.STDIO):
            command, variables = addresses.command_of(address, secrets)
            register(variables)
            reach: Reach = partial(connect_stdio, command, folder, python, variables)
        else:
            url = addresses.url_of(address, secrets)
            if connect is None and urlsplit(url).hostname == "localhost":
                cause = f"the MCP server {label} is inside a sandbox, and there is none"
                raise Refused(cause, "give the entry a `docker` image, or write 127.0.0.1 for this machine")
            reach = partial(connect_http, url, connect)
            keys = [value for name, value in parse_qsl(urlsplit(url).query) if is_secret(name, value)]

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
            return await self._call(session, name, arguments, timeout)
        except ServerLost:
            if session.fragile and (fault := await self._fault_when_alone(name, arguments, timeout)):
                return ToolResult(f"The tool {name} failed: {fault}", failed=True)
            raise

    async def _call(self, session: Session, name: str, arguments: dict[str, Any], timeout: float) -> ToolResult:
        try:
            with session.in_use() as client, anyio.fail_after(timeout):
                result = _result(await client.call_tool(name, arguments))
        except TimeoutError:
            return ToolResult(f"The tool {name} timed out after {timeout:g} s.", failed=True)
        except (MCPError, InputRequiredRoundsExceededError, ValueError, RuntimeError) as error:
            if not is_loss(error):
                cause = self._scrubbed(str(error))[:_MAX_ERROR]
                return ToolResult(f"The tool {name} failed: {cause}", failed=True)
            if is_passing(error):
                raise Unavailable(self._describe("is unavailable", session.explain(error))) from None
            session.retire()
            raise ServerLost(self._describe("was lost", session.explain(error))) from None
        return replace(result, text=self._scrubbed(result.text))

    async def _fault_when_alone(self, name: str, arguments: dict[str, Any], timeout: float) -> str | None:
        """Repeat a call in a session that no other call uses, and say how that was lost if it was.

        A call that crashes its server is no outage, or a model could have its episode left out at will.
        """
        async with self._trying_alone:
            session = self._start()
            try:
                await session.settled.wait()
                if session.tools is not None:
                    await self._call(session, name, arguments, timeout)
            except ServerLost as loss:
                return str(loss) if session.fragile else None
            finally:
                await session.close()
        return None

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
            fault = self._describe("can't be reached", session.fault or "it was closed")
            raise session.refusal or ServerLost(fault)
        return session.tools

    def _describe(self, state: str, cause: str) -> str:
        return f"the MCP server {self.label} {state}: {self._scrubbed(cause)[:_MAX_ERROR]}"

    def _scrubbed(self, text: str) -> str:
        """Remove the known secrets, and the keys that were written into the server's address."""
        text = str(conceal(text))
        for key in self._keys:
            text = text.replace(key, "<secret>")
        return text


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
    if result.structured_content is not None and not _already_holds(texts, result.structured_content):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return ToolResult("\n".join(texts), tuple(images), result.is_error)


def _already_holds(texts: list[str], structured: Any) -> bool:
    """Whether the text blocks repeat the structured content, as the protocol advises for older clients."""
    values = [_json_or_text(text) for text in texts]
    readings = [*values, *texts, values, texts] if texts else []
    # SDKs wrap a result that is no object as {"result": ...}, and send a list as one block for each item.
    if isinstance(structured, dict) and len(structured) == 1:
        ((key, wrapped),) = structured.items()
        if (key == "result" or isinstance(wrapped, str)) and wrapped in readings:
            return True
    without_spaces = "".join("".join(texts).split())
    return structured in readings or "".join(json.dumps(structured, ensure_ascii=False).split()) in without_spaces


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _data_url(data: str, kind: str) -> str | None:
    data = "".join(data.split())
    try:
        is_image = re.fullmatch(r"image/(?!svg)[\w.+-]+", kind) and base64.b64decode(data, validate=True)
    except ValueError:
        return None
    return f"data:{kind};base64,{data}" if is_image else None
