"""The actor that every worker runs in: its environment, its files, its log and its pulse."""

import asyncio
import gc
import logging
import os
import shutil
import socket
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray

from rnowflow import __version__
from rnowflow.runtime.ray import files
from rnowflow.utils import progress, redaction
from rnowflow.utils.logs import RedactingFormatter, handled_by
from rnowflow.utils.machine import interface_with

_PULSE_SECONDS = 2


class Whereabouts(NamedTuple):
    node: str
    host: str
    pid: int
    version: str
    scratch: Path
    """This run's folder on the node."""


class Heartbeat(NamedTuple):
    progress: int
    records: list[tuple[str, int, str]]
    """The logger's name, the level and the text."""


class _Outbox(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(RedactingFormatter())
        self.records: deque[tuple[str, int, str]] = deque()
        self.filled, self._loop = asyncio.Event(), asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.name, record.levelno, self.format(record)))
        self._loop.call_soon_threadsafe(self.filled.set)


class WorkerActor:
    async def prepare(self, run: str, environment: Mapping[str, str], secrets: Mapping[str, str]) -> Whereabouts:
        """It comes first, while neither torch nor CUDA has read the environment."""
        os.environ.update(environment)
        # Left to itself, gloo binds the address of the host's name, which is often 127.0.1.1.
        if interface := interface_with(ray.util.get_node_ip_address()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        gc.set_threshold(50_000)
        redaction.register(secrets)
        self._stack, self._outbox = AsyncExitStack(), _Outbox()
        self._stack.enter_context(handled_by(self._outbox))
        self._scratch = Path(tempfile.gettempdir(), f"rnowflow-{run}")
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        node = ray.get_runtime_context().get_node_id()
        return Whereabouts(node, socket.gethostname(), os.getpid(), __version__, self._scratch)

    async def start(self, host: Any, *arguments: Any) -> None:
        self._worker = await self._stack.enter_async_context(host.open(*arguments))

    async def call(self, method: str, *arguments: Any) -> Any:
        result = await getattr(self._worker, method)(*arguments)
        progress.note()
        return result

    async def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For work on the node's files."""
        return await asyncio.to_thread(function, *arguments)

    async def write(self, folder: Path, parcel: Sequence[files.Piece], contents: Sequence[bytes]) -> None:
        await asyncio.to_thread(files.write, folder, parcel, contents)

    async def pulse(self) -> Heartbeat:
        """Answers when there is something to log, and at least every few seconds."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._outbox.filled.wait(), _PULSE_SECONDS)
        return self._drain()

    async def close(self, *, last: bool) -> Heartbeat:
        try:
            await self._stack.aclose()
        finally:
            if last:
                shutil.rmtree(self._scratch, ignore_errors=True)
        return self._drain()

    def _drain(self) -> Heartbeat:
        self._outbox.filled.clear()
        records = [self._outbox.records.popleft() for _ in range(len(self._outbox.records))]
        # Importing, downloading and reading weights are slow, and are progress too.
        return Heartbeat(progress.count() + len(sys.modules) + progress.disk_traffic(), records)


# Ray shows an actor's class in `ps` and on its dashboard.
class Learner(WorkerActor): ...


class Sampler(WorkerActor): ...


class Teacher(WorkerActor): ...


class RolloutWorker(WorkerActor): ...


STATIONS = {"learner": Learner, "sampler": Sampler, "teacher": Teacher, "rollouts": RolloutWorker}
