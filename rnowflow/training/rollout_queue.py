"""Samples each step's groups, up to `rollout.max_staleness` steps ahead of the learner."""

import asyncio
from collections import deque
from collections.abc import Awaitable
from dataclasses import replace

from rnowflow.config.schema import Config
from rnowflow.interfaces import Algorithm
from rnowflow.learner.batch import accepted
from rnowflow.runs.checkpoints import Progress
from rnowflow.runtime import Workers
from rnowflow.training.schedule import Schedule
from rnowflow.types import Episode, Group
from rnowflow.utils.tasks import cancel_all, gather

STALE = "stale"


class RolloutQueue:
    """A step's rows don't depend on timing, so a slow episode is waited for and the rows drawn say where a run is.

    A step's sampling begins once the samplers have weights that will be fresh enough when it is trained on.
    """

    def __init__(
        self, config: Config, algorithm: Algorithm, schedule: Schedule, workers: Workers, start: Progress
    ) -> None:
        self._config, self._algorithm, self._schedule, self._workers = config, algorithm, schedule, workers
        self._ahead: deque[asyncio.Task[list[Group]]] = deque()
        self._drawn: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        """How many rows the steps begun so far take. With resampling, that is known only when they end."""
        self._drawn.set_result(start.rows)

    async def take(self, step: int) -> list[Group]:
        """The weights of the step before must have been published."""
        bound = self._config.rollout.max_staleness
        while len(self._ahead) <= bound:
            before, self._drawn = self._drawn, asyncio.get_running_loop().create_future()
            sampling = self._sample(step + len(self._ahead), before, self._drawn, self._workers.published())
            self._ahead.append(asyncio.create_task(sampling))
        groups = await self._ahead[0]
        self._ahead.popleft()
        return [
            Group(one.entry, [_unless_stale(each, step - 1, bound) for each in one.episodes]) for one in groups
        ]

    async def aclose(self) -> None:
        await cancel_all(self._ahead)

    async def _sample(
        self, step: int, before: Awaitable[int], after: "asyncio.Future[int]", weights: Awaitable[object]
    ) -> list[Group]:
        data, temperature, schedule = self._config.data, self._config.rollout.temperature, self._schedule
        start = drawn = await before
        groups: list[Group] = []
        rounds = 1 + self._algorithm.max_resamples if step <= schedule.last_step(Progress(step - 1, start)) else 0
        for left in reversed(range(rounds)):
            entries = schedule.draw(drawn, data.batch_size - len(accepted(self._algorithm, groups)))
            drawn += len(entries)
            if last := not (left and entries) or schedule.epochs(drawn).is_integer():
                after.set_result(drawn)
            await weights
            groups += await gather(
                self._workers.episodes.group(one, data.group_size, step, temperature) for one in entries
            )
            if last:
                return groups
        after.set_result(drawn)
        return groups


def _unless_stale(episode: Episode, version: int, bound: int) -> Episode:
    """Only an engine that fails to take its new weights gets this far behind."""
    lag = version - min((one for segment in episode.segments for one in segment.versions), default=version)
    if lag <= bound or episode.error:
        return episode
    error = f"it was sampled from weights {lag} steps old, and rollout.max_staleness is {bound}"
    return replace(episode, ended=STALE, error=error, failure=None)
