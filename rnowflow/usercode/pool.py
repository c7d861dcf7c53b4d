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

_INITIAL_SIZE = 4
_SLOW_CALL_SECONDS = 0.1
_MEMORY_RESERVE = 2**30


class WorkerPool:
    """A pool of workers that start on demand, and are replaced when they crash or time out.

    The pool doubles, up to `max_workers`, while calls queue behind slow ones and cores are idle.
    """

    def __init__(self, spec: WorkerSpec, max_workers: int) -> None:
        self._spec, self._max_workers = spec, max_workers
        self._size = min(_INITIAL_SIZE, max_workers)
        self._slots = asyncio.Semaphore(self._size)
        self._idle: list[Worker] = []
        self._busy_since: dict[Worker, float] = {}
        self._queued = 0
        self._growth_task: asyncio.Task[None] | None = None

    async def ask(self, request: dict[str, Any], timeout: float, clock: Clock) -> dict[str, Any]:
        """Send a request to a free worker. `timeout` and `clock` run only once that worker has the request."""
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
        if self._growth_task:
            self._growth_task.cancel()
        await asyncio.gather(*(worker.kill() for worker in self._idle))

    async def _ready_worker(self) -> Worker:
        """Return a live worker. A failure at this stage is an outage, since the model can't have caused it."""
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
        if self._slots.locked() and (self._growth_task is None or self._growth_task.done()):
            self._growth_task = asyncio.create_task(self._grow_while_queued())
        try:
            await self._slots.acquire()
        finally:
            self._queued -= 1

    async def _grow_while_queued(self) -> None:
        while self._queued and self._size < self._max_workers:
            await asyncio.sleep(_SLOW_CALL_SECONDS)
            slow = any(time.monotonic() - since >= _SLOW_CALL_SECONDS for since in self._busy_since.values())
            if slow and await asyncio.to_thread(_has_idle_capacity):
                for _ in range(min(self._size, self._queued, self._max_workers - self._size)):
                    self._size += 1
                    self._slots.release()


def _has_idle_capacity() -> bool:
    computing = 0
    for descendant in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            computing += descendant.status() == psutil.STATUS_RUNNING
    cores = usable_cores(os.cpu_count() or 1)
    return computing < max(_INITIAL_SIZE, cores) and psutil.virtual_memory().available > _MEMORY_RESERVE
