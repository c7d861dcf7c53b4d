"""The trainer's end of a worker, wherever that runs. It trusts nothing that comes back."""

import asyncio
import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from rnowflow.errors import Refused, Unavailable
from rnowflow.utils.textfiles import UNDECODABLE, display_path

IMPORT_TIMEOUT = 300.0
MAX_REPLY_BYTES = 16 * 2**20

ARGUMENTS = [
    "-B",
    "-u",
    "-c",
    "import sys; sys.path[:] = filter(None, sys.path); import json;"
    "first = json.loads(sys.stdin.buffer.readline()); exec(first.pop('worker')); serve(first)",
]
"""Makes any Python a worker."""

_PACKAGE = Path(__file__).resolve().parent.parent
_SHIPPED = (
    *("__init__.py", "sdk.py", "usercode/__init__.py", "usercode/signatures.py"),
    *(f"judge/{file.name}" for file in sorted(_PACKAGE.glob("judge/*.py"))),
)


class Channel(Protocol):
    stdout: asyncio.StreamReader

    async def write(self, data: bytes) -> None: ...

    async def kill(self) -> None: ...


@dataclass(frozen=True)
class FunctionInfo:
    """What a worker says of a reward or a tool."""

    precondition: bool = False
    sandbox: bool = False
    timeout: float | None = None
    weight: float = 1.0
    decides_pass: bool | None = None
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    hidden: str | None = None
    required_columns: list[str] = field(default_factory=list)
    """The keys of a row's `metadata` that a `trl_reward` can't be called without."""
    needs_trl_adapter: bool = False
    fault: str | None = None
    file: str | None = None
    line: int | None = None

    def schema(self, name: str) -> dict[str, Any]:
        function = {"name": name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    @property
    def place(self) -> tuple[str | None, int | None]:
        return self.file and display_path(Path(self.file)), self.line


class UserCodeError(Exception):
    """User code raised, crashed or ran out of time. Its text is the user's traceback, where there is one."""

    def __init__(self, summary: str, traceback: str = "", places: Any = ()) -> None:
        super().__init__(traceback or summary)
        self.summary, self.places = summary, places

    @property
    def kind(self) -> str:
        """The exception's type, or else what became of the process."""
        return self.summary.partition(":")[0][:80]


class Worker:
    def __init__(self, channel: Channel) -> None:
        self.alive = True
        self._channel = channel

    async def load(self, sources: dict[str, list[str]], *, folder: Path | None, **request: Any) -> dict[str, Any]:
        """Without a `folder` the worker is in a sandbox, which learns no path of this machine."""
        ours = _our_sources(str(_PACKAGE) if folder else "/rnowflow")
        request |= {
            "worker": _read("usercode/worker.py"),
            "sources": sources | ours,
            "folder": folder and str(folder),
        }
        try:
            return await self.ask({"do": "load", **request}, IMPORT_TIMEOUT)
        except UserCodeError:
            await self.kill()
            raise

    async def ask(self, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        """Raises Unavailable for a declared outage, Refused for a misconfigured judge, else UserCodeError."""
        request = {"seconds": timeout} | request
        try:
            async with asyncio.timeout(timeout):
                await self._channel.write(json.dumps(request).encode() + b"\n")
                reply = await self._read_reply()
        except TimeoutError:
            await self.kill()
            raise UserCodeError(f"timed out after {timeout:g} s") from None
        except (ConnectionError, ValueError, RecursionError):
            await self.kill()
            status = getattr(self._channel, "status", None)
            raise UserCodeError(
                f"its process crashed{f', with status {status}' if status is not None else ''}"
            ) from None
        except BaseException:
            await self.kill()
            raise
        if reply.get("unavailable") is True and "name" in request:
            raise Unavailable(f"{request['name']} reported an outage: {as_text(reply.get('error'))}")
        if "fix" in reply and request["do"] == "score":  # never for a tool, which may run the model's code
            raise Refused(as_text(reply.get("error")), as_text(reply["fix"]))
        if "error" in reply:
            raise UserCodeError(as_text(reply["error"]), as_text(reply.get("traceback")), reply.get("places", ()))
        return reply

    @property
    def has_exited(self) -> bool:
        return self._channel.stdout.at_eof()

    async def kill(self) -> None:
        if self.alive:
            self.alive = False
            await self._channel.kill()

    async def _read_reply(self) -> dict[str, Any]:
        line = bytearray()
        while not line.endswith(b"\n"):
            if not (chunk := await self._channel.stdout.read(2**20)):
                raise ConnectionError
            line += chunk
            if len(line) > MAX_REPLY_BYTES:
                raise UserCodeError(f"its result is larger than {MAX_REPLY_BYTES >> 20} MiB")
        reply = json.loads(line)
        if not isinstance(reply, dict):
            raise ValueError
        return reply


def as_text(value: Any) -> str:
    """A field of a reply, as text that can be tokenised and stored."""
    return UNDECODABLE.sub("\ufffd", value) if isinstance(value, str) else ""


def _our_sources(root: str) -> dict[str, list[str]]:
    modules = (f"rnowflow/{file}".removesuffix(".py").removesuffix("/__init__") for file in _SHIPPED)
    return {
        name.replace("/", "."): [f"{root}/{file}", _read(file)]
        for name, file in zip(modules, _SHIPPED, strict=True)
    }


@cache
def _read(file: str) -> str:
    return (_PACKAGE / file).read_text(encoding="utf-8")
