"""A pool of workers on this machine: few for code that computes, many for code that waits."""

import asyncio
import os
import time
from contextlib import suppress
from typing import Any

import psutil

from rnowflow.errors import Unavailable
from rnowflow.usercode.client import UserCodeError, Worker
from rnowflow.usercode.host import WorkerSpec
from rnowflow.utils.clock import Clock
from rnowflow.utils.machine import usable_cores

_FIRST_SIZE = 4
_PATIENCE = 0.1
_MEMORY_RESERVE = 2**30


class WorkerPool:
    """Workers start on demand, and are replaced when they crash or run out of time.

    The pool doubles, up to `most`, while calls queue behind slow ones and cores are idle.
    """

    def __init__(self, spec: WorkerSpec, most: int) -> None:
        self._spec, self._most = spec, most
        self._size = min(_FIRST_SIZE, most)
        self._slots = asyncio.Semaphore(self._size)
        self._idle: list[Worker] = []
        self._busy_since: dict[Worker, float] = {}
        self._queued = 0
        self._grower: asyncio.Task[None] | None = None

    async def ask(self, request: dict[str, Any], timeout: float, clock: Clock) -> dict[str, Any]:
        """Both time limits start when a ready worker takes the call."""
        await self._take_slot()
        try:
            worker = await self._ready_worker()
            self._busy_since[worker] = time.monotonic()
            try:
                async with clock.running():
                    return await worker.ask(request, timeout)
            finally:
                del self._busy_since[worker]
                if worker.alive:
                    self._idle.append(worker)
        finally:
            self._slots.release()

    async def close(self) -> None:
        if self._grower:
            self._grower.cancel()
        await asyncio.gather(*(worker.kill() for worker in self._idle))

    async def _ready_worker(self) -> Worker:
        """What befalls a worker before it has the call is no fault of the model's."""
        while self._idle:
            if not (worker := self._idle.pop()).has_exited:
                return worker
            await worker.kill()
        try:
            return (await self._spec.start())[0]
        except (UserCodeError, OSError) as error:
            raise Unavailable(f"a {self._spec.kind} worker could not start: {error}") from error

    async def _take_slot(self) -> None:
        self._queued += 1
        if self._slots.locked() and (self._grower is None or self._grower.done()):
            self._grower = asyncio.create_task(self._grow_while_queued())
        try:
            await self._slots.acquire()
        finally:
            self._queued -= 1

    async def _grow_while_queued(self) -> None:
        while self._queued and self._size < self._most:
            await asyncio.sleep(_PATIENCE)
            slow = any(time.monotonic() - since >= _PATIENCE for since in self._busy_since.values())
            if slow and await asyncio.to_thread(_machine_has_room):
                for _ in range(min(self._size, self._queued, self._most - self._size)):
                    self._size += 1
                    self._slots.release()


def _machine_has_room() -> bool:
    computing = 0
    for descendant in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            computing += descendant.status() == psutil.STATUS_RUNNING
    cores = usable_cores(os.cpu_count() or 1)
    return computing < max(_FIRST_SIZE, cores) and psutil.virtual_memory().available > _MEMORY_RESERVE
