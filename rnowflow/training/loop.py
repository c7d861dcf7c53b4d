"""The training loop."""

import random
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass

from rnowflow.config.schema import Config
from rnowflow.interfaces import Algorithm
from rnowflow.learner.batch import accepted, is_trainable, make_batch
from rnowflow.runs.checkpoints import Progress
from rnowflow.runtime import Workers
from rnowflow.training.recorder import Recorder
from rnowflow.training.rollout_queue import RolloutQueue
from rnowflow.training.schedule import Schedule
from rnowflow.types import Group
from rnowflow.utils.seeds import derive_seed


@dataclass
class Loop:
    """Wherever it is cancelled, `progress` and the learner's weights belong to the same step."""

    config: Config
    algorithm: Algorithm
    schedule: Schedule
    workers: Workers
    recorder: Recorder
    progress: Progress
    rate_factor: float = 1.0
    """What rollbacks have left of the learning rate."""

    async def run(self, after_step: Callable[[Mapping[str, float]], Awaitable[None]]) -> None:
        """The weights of `progress` must have been published."""
        async with aclosing(
            RolloutQueue(self.config, self.algorithm, self.schedule, self.workers, self.progress)
        ) as feed:
            while self.progress.step < self.schedule.last_step(self.progress):
                recorded = await self._step(self.progress.step + 1, feed)
                await self.recorder.checkpoint_if_due(self.progress)
                await after_step(recorded)

    async def _step(self, step: int, feed: RolloutQueue) -> Mapping[str, float]:
        started, workers, seed = time.perf_counter(), self.workers, derive_seed(self.config.seed, "step", step)
        groups = await feed.take(step)
        self.recorder.inspect(step, groups)
        sampled = time.perf_counter()

        await workers.make_room()
        groups = await annotated(groups, workers)
        _seed_plugins(seed)
        batch = make_batch(self.algorithm, accepted(self.algorithm, groups))
        metrics = await workers.learner.update(batch, self.rate_factor * self.schedule.pace(self.progress), seed)
        self.progress = Progress(step, self.progress.rows + len(groups))
        updated = time.perf_counter()
        try:
            await workers.publish(step)
            if not self.config.rollout.max_staleness:
                await workers.published()
        finally:  # the step has been taken, so it is recorded even if the run stops here
            times = {
                "sample": sampled - started,
                "update": updated - sampled,
                "step": time.perf_counter() - started,
            }
            recorded = self.recorder.record(self.progress, groups, batch, metrics, times)
        return recorded


async def annotated(groups: list[Group], workers: Workers) -> list[Group]:
    """Add what the algorithm needs of other models: a teacher, the reference, a critic."""
    episodes = [episode for group in groups for episode in group.episodes if is_trainable(episode)]
    if workers.teacher:
        episodes = await workers.teacher.annotate(episodes)
    if workers.project.settings.algorithm.needs & {"reference", "critic"}:
        episodes = await workers.learner.annotate(episodes)
    done = iter(episodes)
    return [
        Group(group.entry, [next(done) if is_trainable(episode) else episode for episode in group.episodes])
        for group in groups
    ]


def _seed_plugins(seed: int) -> None:
    """The core draws nothing from the global generators, but an algorithm might."""
    random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
