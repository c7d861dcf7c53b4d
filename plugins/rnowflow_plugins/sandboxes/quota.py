"""Holds each box to `sandbox.disk_mb`, where the file system has no quota that could.

Measuring a box can be slow, so it is done only when enough has been written to the whole disk for that box to
have reached its limit.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress

from rnowflow.api import Unavailable
from rnowflow_plugins.sandboxes.limits import MIB

FILE_BYTES = 4096
"""What a file is charged besides its content, so that a flood of empty ones counts too."""

_ALWAYS_ALLOWED = 256 * MIB


class Disk(ABC):
    """The storage that all of a provider's boxes share."""

    def __init__(self, limit_mb: int) -> None:
        self.limit = limit_mb * MIB or float("inf")
        self.free = float("inf")
        self.written = 0.0
        """It grows by at least as much as any box does."""

    @abstractmethod
    def refresh(self) -> None:
        """Update `free` and `written`. It is called many times a second."""

    @property
    def allowance(self) -> float:
        """What one box may hold now. It shrinks as the disk fills, so that many boxes together can't fill it."""
        return self.limit if self.limit == float("inf") else min(self.limit, max(self.free / 2, _ALWAYS_ALLOWED))


class Quota:
    """One box's account on a disk."""

    def __init__(self, disk: Disk, measure: Callable[[], Awaitable[int]]) -> None:
        disk.refresh()
        self.disk, self._measure = disk, measure
        self._held, self._written_then = 0, disk.written
        self._measuring: asyncio.Task[None] | None = None
        self.overflow: str | None = None
        """Set for good once the box has been found at its limit."""

    def check_if_due(self, on_overflow: Callable[[], None]) -> asyncio.Task[None] | None:
        """Start to measure the box if it can have reached its limit. Return the measurement that is under way."""
        if self._measuring is None or self._measuring.done():
            at_most = self._held + self.disk.written - self._written_then
            due = self.overflow is None and at_most >= self.disk.allowance
            self._measuring = asyncio.create_task(self._check(on_overflow)) if due else None
        return self._measuring

    async def _check(self, on_overflow: Callable[[], None]) -> None:
        written = self.disk.written
        with suppress(Unavailable):
            self._held, self._written_then = await self._measure(), written
            held = f"its files take {self._held // MIB:,} MiB"
            if self._held >= self.disk.limit:
                self.overflow = f"{held}, and sandbox.disk_mb is {self.disk.limit // MIB:,}"
            elif self._held >= self.disk.allowance:
                self.overflow = (
                    f"{held}, and all sandboxes together have only {self.disk.free // MIB:,.0f} MiB left"
                )
            if self.overflow:
                on_overflow()
