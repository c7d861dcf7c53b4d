"""Tracks what a run is waiting for, and fails the run when no worker makes progress."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from rnowflow.errors import Failed

Result = TypeVar("Result")

_SILENT_SECONDS = 5
_MAX_LINES = 12


class WorkerFailure(Failed):
    """A failure of the workers themselves, about which Ray's logs may say more."""


@dataclass(eq=False)
class _Wait:
    description: str
    since: float = field(default_factory=time.monotonic)


class Watchdog:
    """Interrupts guarded work after `stall_minutes` without progress, or when a worker is lost for good."""

    def __init__(self, stall_minutes: float) -> None:
        self._timeout = 60 * stall_minutes
        self._last_progress = time.monotonic()
        self._waits: set[_Wait] = set()
        self._interrupts: set[asyncio.Future[None]] = set()
        self.last_heartbeat: dict[str, float] = {}
        """When each live worker last answered."""

    def record_progress(self) -> None:
        self._last_progress = time.monotonic()

    @contextmanager
    def waiting_for(self, description: str) -> Iterator[None]:
        """Record what the block waits for, for the report of a stall."""
        self._waits.add(wait := _Wait(description))
        try:
            yield
        finally:
            self._waits.remove(wait)

    async def guard(self, work: Awaitable[Result]) -> Result:
        """Await work that the run depends on. `interrupt` cancels it, and raises its error here."""
        if not self._interrupts:
            self.record_progress()
        task, interrupt = asyncio.ensure_future(work), asyncio.get_running_loop().create_future()
        self._interrupts.add(interrupt)
        try:
            await asyncio.wait([task, interrupt], return_when=asyncio.FIRST_COMPLETED)
            if interrupt.done() and (error := interrupt.exception()) and not task.done():
                raise error
            return task.result()
        finally:
            self._interrupts.remove(interrupt)
            task.cancel()

    def interrupt(self, error: Exception) -> None:
        for interrupt in self._interrupts:
            if not interrupt.done():
                interrupt.set_exception(error)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._timeout / 10))
            if self._interrupts and time.monotonic() - self._last_progress > self._timeout:
                self.interrupt(WorkerFailure(self._report()))
                self.record_progress()

    def silent(self) -> dict[str, float]:
        """Return the workers that have stopped answering, and for how many seconds."""
        now = time.monotonic()
        return {name: now - last for name, last in self.last_heartbeat.items() if now - last > _SILENT_SECONDS}

    def _report(self) -> str:
        waits, silent = sorted(self._waits, key=lambda wait: wait.since), self.silent()
        lines = [f"{name} has not answered for {seconds:.0f} s" for name, seconds in silent.items()]
        lines += [
            line + f" ({count} times)" * (count > 1)
            for line, count in Counter(wait.description for wait in waits).items()
        ]
        more = [f"and {len(lines) - _MAX_LINES} more"] if len(lines) > _MAX_LINES else []
        fix = "fix: check the worker that is named first; if its work is merely slow, raise runtime.stall_minutes"
        opening = f"The run has stalled: no worker has finished anything in {self._timeout / 60:g} minutes."
        return "\n  ".join([opening, *lines[:_MAX_LINES], *more, fix])
