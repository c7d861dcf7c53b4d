"""Which tools an entry is offered, and the carrying out of a call to one."""

from __future__ import annotations

import asyncio
import logging
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rnowflow.config.addresses import label_of, sandbox_port
from rnowflow.errors import Problems, Refused, Unavailable, closest, suggest
from rnowflow.project.agents import offers_tools
from rnowflow.project.load import Project
from rnowflow.sandboxing.boxes import SandboxManager
from rnowflow.sandboxing.pool import Lease
from rnowflow.tools.arguments import BadArguments, coerce, parse_arguments
from rnowflow.types import MAX_IMAGES, Call, Entry, ToolResult, ToolSchema
from rnowflow.usercode.client import UserCodeError, as_text
from rnowflow.usercode.environment import project_python
from rnowflow.usercode.pool import WorkerPool
from rnowflow.usercode.worker import MAX_TEXT
from rnowflow.utils.clock import Clock
from rnowflow.utils.redaction import conceal, redact, without_cut_secret

if TYPE_CHECKING:
    from rnowflow.mcp.servers import McpServer

log = logging.getLogger(__name__)

_IMAGE = re.compile(r"data:image/\w+;base64,[\w+/=-]+", re.ASCII)
_OWN = "tools.py"
# "Error: ...", "Error 404: ..." or "Error while saving: ...", but no measurement such as "Error rate: 0.2%".
_CAUGHT_ERROR = re.compile(
    r"\s*error(?: \d+| (?:while|when|during|calling|executing|fetching|opening|reading|running|writing)\b[^:\n]*)?"
    r"\s*(?::(?!\s*[-+±]?\d*\.\d+\S*\s*$)|[.!]?\s*$)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Caller:
    """The episode that makes a call."""

    entry: Entry
    clock: Clock
    sandbox: Lease | None


@dataclass(frozen=True)
class Tool:
    schema: ToolSchema
    origin: str
    run: Callable[[Caller, dict[str, Any], int], Awaitable[ToolResult]]

    @property
    def parameters(self) -> dict[str, Any]:
        """A Python function takes only the arguments that it names, where a JSON schema allows others."""
        return {"additionalProperties": self.origin != _OWN, **self.schema["function"]["parameters"]}


@asynccontextmanager
async def start_toolbox(project: Project, boxes: SandboxManager | None) -> AsyncIterator[Toolbox]:
    rollout = project.settings.config.rollout
    async with AsyncExitStack() as stack:
        pool = WorkerPool(project.tools.worker, rollout.tool_workers) if project.tools.worker else None
        if pool:
            stack.push_async_callback(pool.close)
        servers = []
        for address in rollout.mcp_addresses:
            if not sandbox_port(address):
                servers.append(await _open_server(project, address))
                stack.push_async_callback(servers[-1].close)
        toolbox = Toolbox(project, pool, servers, boxes)
        await toolbox.check_names()
        yield toolbox


class Toolbox:
    def __init__(
        self, project: Project, pool: WorkerPool | None, servers: Sequence[McpServer], boxes: SandboxManager | None
    ) -> None:
        self._project, self._pool, self._boxes = project, pool, boxes
        self._timeout = project.settings.config.rollout.tool_timeout
        self._everywhere: dict[str, Tool] = {}
        for name, function in project.tools.defined.items():
            self._everywhere[name] = Tool(function.schema(name), _OWN, partial(self._run_own, name))
        for server in servers:
            _add(self._everywhere, server.tools, server.label, partial(self._run_served, server))

    async def offered(self, entry: Entry) -> dict[str, Tool]:
        """Raises ValueError if the entry names a tool that it can't have."""
        if not offers_tools(self._project.settings.config):
            return {}
        tools = await self._available(entry)
        for name in entry.tools or ():
            if name not in tools:
                raise ValueError(f"unknown tool {name!r}; {suggest(name, tools)}")
        return (
            tools if entry.tools is None else {name: tool for name, tool in tools.items() if name in entry.tools}
        )

    async def check_names(self) -> None:
        """What `check` could not: the rows' tool names against the servers, and the servers against each other."""
        problems = Problems()
        for rows in self._project.data:
            for index in list(rows.sandbox_user_rows.values())[:8]:
                await self._available(rows.row(index))
            for name, index in rows.tool_rows.items():
                entry = rows.row(index)
                if name not in self._everywhere and name not in (tools := await self._available(entry)):
                    problems.add(f"unknown tool {name!r}", suggest(name, tools), rows.file, entry.line)
        problems.refuse_if_any()

    async def _available(self, entry: Entry) -> dict[str, Tool]:
        tools = dict(self._everywhere)
        for address, schemas in (await self._boxes.server_tools(entry) if self._boxes else {}).items():
            _add(tools, schemas, label_of(address), partial(self._run_in_sandbox, address))
        return tools

    async def _run_own(self, name: str, caller: Caller, arguments: dict[str, Any], seed: int) -> ToolResult:
        function = self._project.tools.defined[name]
        runner = caller.sandbox if function.sandbox else self._pool
        assert runner is not None
        hidden = {function.hidden: caller.entry.metadata} if function.hidden else {}
        request = {"do": "call", "name": name, "arguments": arguments, "hidden": hidden, "seed": seed}
        try:
            return _result(await runner.ask(request, function.timeout or self._timeout, caller.clock))
        except UserCodeError as error:
            log.debug("The tool %s failed: %s", name, error)
            return ToolResult(f"Error: the tool {name} failed: {error.summary}", failed=True)

    async def _run_served(
        self, server: McpServer, name: str, caller: Caller, arguments: dict[str, Any], seed: int
    ) -> ToolResult:
        async with caller.clock.running():
            return await server.call(name, arguments, self._timeout)

    async def _run_in_sandbox(
        self, address: str, name: str, caller: Caller, arguments: dict[str, Any], seed: int
    ) -> ToolResult:
        assert caller.sandbox is not None
        instance = await caller.sandbox.instance()
        return await instance.call_server(address, name, arguments, self._timeout, caller.clock)


async def execute_call(
    call: Mapping[str, Any], tools: Mapping[str, Tool], caller: Caller, seed: int
) -> tuple[ToolResult, Call]:
    """Whatever is wrong with the call or goes wrong in the tool becomes a result that the model can read.

    The result holds no known secret, so it can be cut anywhere.
    """
    name = call["function"].get("name") or ""
    try:
        arguments = parse_arguments(call["function"].get("arguments"))
        if name not in tools:
            near = closest(name, tools)
            advice = f"did you mean {near}?" if near else f"the tools are {', '.join(tools)}"
            raise BadArguments(
                f"{f'there is no tool {name[:80]}' if name else 'the call names no tool'}; {advice}"
            )
        arguments = coerce(arguments, tools[name].parameters)
    except BadArguments as fault:
        return ToolResult(f"Error: {fault}", failed=True), Call(name=name, outcome="invalid", error=str(fault))

    result = await tools[name].run(caller, arguments, seed)
    if not (result.failed or _CAUGHT_ERROR.match(result.text)):
        return replace(result, text=conceal(result.text)), Call(name=name, outcome="ok")
    text = redact(result.text)  # an exception often quotes the URL or the header that held a key
    return ToolResult(text, result.images, True), Call(name=name, outcome="failed", error=text[:500])


def _add(tools: dict[str, Tool], schemas: Mapping[str, ToolSchema], origin: str, run: Callable[..., Any]) -> None:
    if clashes := [name for name in schemas if name in tools]:
        cause = f"{origin} and {tools[clashes[0]].origin} both have a tool named {', '.join(clashes)}"
        raise Refused(cause, "rename it in one of them, or remove one from rollout.mcp_url")
    tools.update({name: Tool(schema, origin, partial(run, name)) for name, schema in schemas.items()})


def _result(reply: dict[str, Any]) -> ToolResult:
    images = reply.get("images")
    if not (isinstance(reply.get("text"), str) and isinstance(images, list)):
        raise UserCodeError("its process answered with something other than a result")
    if len(images) > MAX_IMAGES or not all(isinstance(one, str) and _IMAGE.fullmatch(one) for one in images):
        raise UserCodeError(f"it may return at most {MAX_IMAGES} images, each with its `data` in base64")
    text = as_text(reply["text"])
    if len(text) >= MAX_TEXT:
        text = without_cut_secret(conceal(text))
    return ToolResult(text, tuple(images), reply.get("failed") is True)


async def _open_server(project: Project, address: str) -> McpServer:
    from rnowflow.mcp.servers import McpServer

    python = (
        await asyncio.to_thread(project_python, project.folder) if address.startswith("stdio:") else sys.executable
    )
    try:
        return await McpServer.open(address, folder=project.folder, python=python, secrets=project.secrets)
    except Unavailable as fault:
        fix = "start it, or correct rollout.mcp_url"
        if address.startswith("stdio:"):
            fix = "correct rollout.mcp_url; a server gets only the variables named there: stdio:KEY=${KEY} COMMAND"
        raise Refused(str(fault), fix) from fault
