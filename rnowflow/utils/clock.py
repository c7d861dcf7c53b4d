"""An episode's time limit, and how long it waits for infrastructure that is down."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import ClassVar, TypeVar

from rnowflow.errors import Unavailable

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 8.0
_FEWEST_RETRIES = 2
_SECONDS_BETWEEN_WARNINGS = 60


class EpisodeTimeout(Exception):
    """The time on a `Clock` has run out."""


class Clock:
    """It runs only while the episode is being worked on, so a queue or an outage never times one out."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.left = seconds

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        started, limit = time.monotonic(), asyncio.timeout(self.left if self.left < math.inf else None)
        try:
            async with limit:
                yield
        except TimeoutError:
            if limit.expired():
                raise EpisodeTimeout from None
            raise
        except Unavailable:
            started = time.monotonic()
            raise
        finally:
            self.left -= time.monotonic() - started


class Backoff:
    """Repeats work that meets an outage, for `seconds` from the first one and at least twice.

    One instance serves a whole episode, so work that is nested in other work doesn't multiply the wait.
    """

    _warned_at: ClassVar[float] = -math.inf
    """Shared, since one outage meets all the episodes in flight."""

    def __init__(self, seconds: float, max_retries: int | None = None) -> None:
        self.retries = 0
        self._seconds, self._max_retries = seconds, max_retries
        self._deadline: float | None = None

    async def retry(self, work: Callable[[], Awaitable[Result]]) -> Result:
        """Raises the last Unavailable if the outage outlasts the wait."""
        while True:
            try:
                return await work()
            except Unavailable as outage:
                if not await self.pause(str(outage)):
                    raise

    async def pause(self, outage: str) -> bool:
        """Wait until the next try is due. Returns False, at once, if there is to be none."""
        now = time.monotonic()
        self._deadline = self._deadline or now + self._seconds
        left = max(self._deadline - now, 0)
        if self.retries == self._max_retries or (not left and self.retries >= _FEWEST_RETRIES):
            return False
        if left and self.retries and now - Backoff._warned_at > _SECONDS_BETWEEN_WARNINGS:
            Backoff._warned_at = now
            log.warning(
                "Waiting up to %.0f s more (rollout.outage_timeout) for an outage to end: %s", left, outage
            )
        else:
            log.debug("Trying again after an outage: %s", outage)
        await asyncio.sleep(min(_FIRST_PAUSE * 2 ** min(self.retries, 16), _LONGEST_PAUSE, left))
        self.retries += 1
        return True
