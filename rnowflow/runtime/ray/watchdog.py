"""Knows who the run is waiting for, and ends the waiting when nobody gets anywhere."""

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
_MOST_LINES = 12


class Breakdown(Failed):
    """A failure of the workers themselves, about which Ray's logs may say more."""


@dataclass(eq=False)
class _Wait:
    sentence: str
    since: float = field(default_factory=time.monotonic)


class Watchdog:
    def __init__(self, stall_minutes: float) -> None:
        self._patience = 60 * stall_minutes
        self._moved_at = time.monotonic()
        self._waits: set[_Wait] = set()
        self._alarms: set[asyncio.Future[None]] = set()
        self.heard_at: dict[str, float] = {}
        """When each living worker last answered."""

    def note_progress(self) -> None:
        self._moved_at = time.monotonic()

    @contextmanager
    def noting(self, sentence: str) -> Iterator[None]:
        """What is being waited for, in case a stall has to be explained."""
        self._waits.add(wait := _Wait(sentence))
        try:
            yield
        finally:
            self._waits.remove(wait)

    async def guarded(self, work: Awaitable[Result]) -> Result:
        """The run can't go on without this, so `interrupt` ends it."""
        if not self._alarms:
            self.note_progress()
        task, alarm = asyncio.ensure_future(work), asyncio.get_running_loop().create_future()
        self._alarms.add(alarm)
        try:
            await asyncio.wait([task, alarm], return_when=asyncio.FIRST_COMPLETED)
            if alarm.done() and (error := alarm.exception()) and not task.done():
                raise error
            return task.result()
        finally:
            self._alarms.remove(alarm)
            task.cancel()

    def interrupt(self, error: Exception) -> None:
        for alarm in self._alarms:
            if not alarm.done():
                alarm.set_exception(error)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._patience / 10))
            if self._alarms and time.monotonic() - self._moved_at > self._patience:
                self.interrupt(Breakdown(self._report()))
                self.note_progress()

    def silent(self) -> dict[str, float]:
        """The workers that have stopped answering, and for how many seconds."""
        now = time.monotonic()
        return {name: now - at for name, at in self.heard_at.items() if now - at > _SILENT_SECONDS}

    def _report(self) -> str:
        waits, silent = sorted(self._waits, key=lambda wait: wait.since), self.silent()
        lines = [f"{name} has not answered for {seconds:.0f} s" for name, seconds in silent.items()]
        lines += [
            one + f" ({count} times)" * (count > 1)
            for one, count in Counter(wait.sentence for wait in waits).items()
        ]
        more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
        fix = "fix: see to the worker that is named first; if its work is merely slow, raise runtime.stall_minutes"
        opening = f"The run has stalled: no worker has finished anything in {self._patience / 60:g} minutes."
        return "\n  ".join([opening, *lines[:_MOST_LINES], *more, fix])
