"""A real MCP server, from the official SDK. As a script it speaks stdio, or HTTP if it is given a port."""

import asyncio
import json
import os
import socket
import sys
import threading

import uvicorn
from mcp import types
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import PlainTextResponse

PNG = b"\x89PNG\r\n\x1a\n"


class Paged(MCPServer):
    async def _handle_list_tools(self, ctx, params):
        tools = (await super()._handle_list_tools(ctx, params)).tools
        start = int((params and params.cursor) or 0)
        next_cursor = str(start + 4) if start + 4 < len(tools) else None
        return types.ListToolsResult(tools=tools[start : start + 4], next_cursor=next_cursor)


def make_server():
    server, arrived = Paged("toy", log_level="CRITICAL"), []

    @server.tool()
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    @server.tool()
    def fail() -> str:
        raise ToolError("out of cheese")

    @server.tool()
    async def meet(crowd: int) -> str:
        """Returns once this many calls have come."""
        arrived.append(None)
        while len(arrived) < crowd:
            await asyncio.sleep(0.005)
        return "met"

    @server.tool(structured_output=False)
    def screenshot():
        return ["the screen", Image(data=PNG, format="png")]

    @server.tool(structured_output=False)
    def flood(size: int):
        return "x" * size

    @server.tool()
    def whereabouts() -> str:
        print("a word on stderr", file=sys.stderr, flush=True)
        return json.dumps([os.getpid(), os.path.realpath("."), dict(os.environ)])

    @server.tool()
    def crash() -> str:
        os._exit(1)

    return server


class Served:
    """Serves over HTTP from a thread. `intercept` may return an ASGI app that answers a request instead."""

    def __init__(self, transport, port=0):
        server = make_server()
        self.app = (
            server.sse_app()
            if transport == "sse"
            else server.streamable_http_app(json_response=transport == "json")
        )
        self.legacy, self.intercept, self.requests = transport == "legacy", lambda scope: None, []
        self.socket = socket.create_server(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = self.socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/{'sse' if transport == 'sse' else 'mcp'}"
        config = uvicorn.Config(self.answer, interface="asgi3", log_config=None, log_level="critical", ws="none")
        self.server = uvicorn.Server(config)
        self.stopping = threading.Event()
        self.server.main_loop = lambda: asyncio.to_thread(self.stopping.wait)
        self.server.shutdown = self.crash
        self.thread = threading.Thread(target=self.server.run, args=[[self.socket]], daemon=True)
        self.thread.start()

    async def answer(self, scope, receive, send):
        app = None
        if scope["type"] == "http":
            self.requests.append(scope)
            app = self.intercept(scope)
            if self.legacy and (b"mcp-method", b"server/discover") in scope["headers"]:
                app = PlainTextResponse("Bad Request", 400)  # as servers from before that method do
        await (app or self.app)(scope, receive, send)

    async def crash(self, sockets):
        self.server.servers[0].close()
        for connection in list(self.server.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)

    def stop(self):
        self.stopping.set()
        self.thread.join()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        make_server().run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        print("a stray print", flush=True)
        make_server().run()
