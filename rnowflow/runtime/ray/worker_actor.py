"""The Ray actor in which every service runs."""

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

_HEARTBEAT_SECONDS = 2


class ActorInfo(NamedTuple):
    """Where an actor runs, and with which version of rnowflow."""

    node: str
    host: str
    pid: int
    version: str
    scratch: Path
    """This run's folder on the node."""


class Heartbeat(NamedTuple):
    """An actor's sign of life, with its new log records."""

    progress: int
    """A number that changes whenever the actor has done some work."""
    records: list[tuple[str, int, str]]
    """Each record's logger name, level and text."""


class _LogBuffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(RedactingFormatter())
        self.records: deque[tuple[str, int, str]] = deque()
        self.has_records, self._loop = asyncio.Event(), asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.name, record.levelno, self.format(record)))
        self._loop.call_soon_threadsafe(self.has_records.set)


class WorkerActor:
    """Hosts one service, and gives the driver access to its environment, files and log."""

    async def prepare(self, run: str, environment: Mapping[str, str], secrets: Mapping[str, str]) -> ActorInfo:
        """Set the process up. This is the first call, made before torch or CUDA reads the environment."""
        os.environ.update(environment)
        # By default, gloo binds the address of the host's name, which is often 127.0.1.1.
        if interface := interface_with(ray.util.get_node_ip_address()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        gc.set_threshold(50_000)
        redaction.register(secrets)
        self._stack, self._logs = AsyncExitStack(), _LogBuffer()
        self._stack.enter_context(handled_by(self._logs))
        self._scratch = Path(tempfile.gettempdir(), f"rnowflow-{run}")
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        node = ray.get_runtime_context().get_node_id()
        return ActorInfo(node, socket.gethostname(), os.getpid(), __version__, self._scratch)

    async def start(self, service: Any, *arguments: Any) -> None:
        self._service = await self._stack.enter_async_context(service.open(*arguments))

    async def call(self, method: str, *arguments: Any) -> Any:
        result = await getattr(self._service, method)(*arguments)
        progress.note()
        return result

    async def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a blocking function on this node, such as one that reads or deletes files."""
        return await asyncio.to_thread(function, *arguments)

    async def write(self, folder: Path, chunk: Sequence[files.FileRange], contents: Sequence[bytes]) -> None:
        await asyncio.to_thread(files.write, folder, chunk, contents)

    async def heartbeat(self) -> Heartbeat:
        """Return as soon as there is something to log, and at the latest after a few seconds."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._logs.has_records.wait(), _HEARTBEAT_SECONDS)
        return self._drain()

    async def close(self, *, last: bool) -> Heartbeat:
        try:
            await self._stack.aclose()
        finally:
            if last:
                shutil.rmtree(self._scratch, ignore_errors=True)
        return self._drain()

    def _drain(self) -> Heartbeat:
        self._logs.has_records.clear()
        records = [self._logs.records.popleft() for _ in range(len(self._logs.records))]
        # Importing, downloading and reading weights are slow, and are progress too.
        return Heartbeat(progress.count() + len(sys.modules) + progress.disk_traffic(), records)


# Ray shows an actor's class in `ps` and on its dashboard.
class Learner(WorkerActor):
    """The actor of a learner rank."""


class Sampler(WorkerActor):
    """The actor of a sampler replica."""


class Teacher(WorkerActor):
    """The actor of a teacher replica."""


class RolloutWorker(WorkerActor):
    """The actor of a rollout worker."""


ACTOR_CLASSES = {"learner": Learner, "sampler": Sampler, "teacher": Teacher, "rollouts": RolloutWorker}
