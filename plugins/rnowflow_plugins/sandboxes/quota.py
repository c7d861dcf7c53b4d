"""Enforces `sandbox.disk_mb` by polling, since the file systems under a sandbox usually have no quotas.

Measuring a box can be slow. So a box is measured only after enough has been written to the whole disk that the
box could have reached its limit.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress

from rnowflow.api import Unavailable
from rnowflow_plugins.sandboxes.limits import MIB

FILE_BYTES = 4096
"""The overhead that is counted for each file, so that a flood of empty files also reaches the limit."""

_MIN_ALLOWANCE = 256 * MIB


class Disk(ABC):
    """The storage that all of a provider's boxes share."""

    def __init__(self, limit_mb: int) -> None:
        self.limit = limit_mb * MIB or float("inf")
        self.free = float("inf")
        self.written = 0.0
        """A running total of bytes written. It grows at least as fast as the usage of any one box."""

    @abstractmethod
    def refresh(self) -> None:
        """Update `free` and `written`. This is called many times a second, so it must be cheap."""

    @property
    def allowance(self) -> float:
        """The bytes that one box may use. It shrinks as the disk fills, so that many boxes can't fill it."""
        return self.limit if self.limit == float("inf") else min(self.limit, max(self.free / 2, _MIN_ALLOWANCE))


class Quota:
    """Tracks one box's usage of a `Disk`."""

    def __init__(self, disk: Disk, measure: Callable[[], Awaitable[int]]) -> None:
        disk.refresh()
        self.disk, self._measure = disk, measure
        self._used, self._written_at_last_check = 0, disk.written
        self._measurement: asyncio.Task[None] | None = None
        self.overflow: str | None = None
        """A description of how the box exceeded its limit. Once set, it stays set."""

    def check_if_due(self, on_overflow: Callable[[], None]) -> asyncio.Task[None] | None:
        """Start measuring the box if it could have reached its limit. Return the running measurement, if any."""
        if self._measurement is None or self._measurement.done():
            upper_bound = self._used + self.disk.written - self._written_at_last_check
            due = self.overflow is None and upper_bound >= self.disk.allowance
            self._measurement = asyncio.create_task(self._check(on_overflow)) if due else None
        return self._measurement

    async def _check(self, on_overflow: Callable[[], None]) -> None:
        written = self.disk.written
        with suppress(Unavailable):
            self._used, self._written_at_last_check = await self._measure(), written
            usage = f"the sandbox's files take {self._used // MIB:,} MiB"
            if self._used >= self.disk.limit:
                self.overflow = f"{usage}, and sandbox.disk_mb is {self.disk.limit // MIB:,}"
            elif self._used >= self.disk.allowance:
                self.overflow = (
                    f"{usage}, and all sandboxes together have only {self.disk.free // MIB:,.0f} MiB left"
                )
            if self.overflow:
                on_overflow()
