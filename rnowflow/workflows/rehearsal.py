"""One step of training that changes and saves nothing, to see what a run would have to work with."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from statistics import fmean
from typing import Any, Protocol, cast

from rnowflow.errors import Unavailable
from rnowflow.learner.batch import accepted, make_batch
from rnowflow.losses.failures import with_failure_totals
from rnowflow.project.load import Project
from rnowflow.rollouts.scorer import RewardResult
from rnowflow.rollouts.summaries import demonstration_metrics, rollout_metrics
from rnowflow.runs.checkpoints import Progress
from rnowflow.runtime import start_workers
from rnowflow.sdk import get_response
from rnowflow.training.loop import annotated
from rnowflow.training.schedule import Schedule
from rnowflow.types import Entry, Episode, Group
from rnowflow.utils.tasks import gather

_FEWEST_GROUPS = 8
_CONSTANTS_TRIED_ON = 32


class _Scores(Protocol):
    async def score_reply(self, entry: Entry, reply: str) -> RewardResult: ...


async def rehearse(project: Project) -> dict[str, Any]:
    config, algorithm = project.settings.config, project.settings.algorithm
    schedule, size = Schedule(project.train, config), config.data.batch_size
    async with start_workers(project, datetime.now().astimezone(), training=True) as workers:
        await workers.publish(0)
        await workers.published()
        groups: list[Group] = []
        while len(groups) < min(len(project.train), 1 if project.supervised else _FEWEST_GROUPS):
            started, entries = time.perf_counter(), schedule.draw(len(groups), size)
            step = 1 + len(groups) // size
            some = await gather(
                workers.episodes.group(one, config.data.group_size, step, config.rollout.temperature)
                for one in entries
            )
            if len(entries) == size or not groups:  # the first is slowed by warming up, so a later one is timed
                sampling, timed = time.perf_counter() - started, some
            groups += some

        started = time.perf_counter()
        await workers.make_room()
        batch = make_batch(algorithm, accepted(algorithm, await annotated(timed, workers)))
        # As if every group had spread, which is what a run that learns has to pay for.
        await workers.learner.update([replace(one, advantages=[1.0] * len(one.advantages)) for one in batch], 0, 0)
        seconds = sampling + time.perf_counter() - started
        constants = (
            [] if project.supervised else await _constants(project, cast(_Scores, workers.episodes), groups)
        )
        peak = await workers.learner.peak_memory()

    episodes = [episode for group in groups for episode in group.episodes]
    steps, price = schedule.last_step(Progress()), config.runtime.price_per_hour
    return {
        "metrics": demonstration_metrics(groups)
        if project.supervised
        else rollout_metrics(groups, 1, with_tools=project.has_tools),
        "error": next((episode.error for episode in episodes if episode.error), None),
        "failure": next((str(episode.failure) for episode in episodes if episode.failure), None),
        "constants": constants,
        "step_seconds": seconds,
        "seconds": steps * seconds,
        "cost": price and price * steps * seconds / 3600,
        "peak_gib": peak / 2**30,
    }


async def _constants(project: Project, rollouts: _Scores, groups: Sequence[Group]) -> list[dict[str, Any]]:
    """What the same reply to every prompt earns: none, an evasion, and the commonest answer and reply."""
    entries: list[Entry] = list(project.train.at_most(_CONSTANTS_TRIED_ON, project.settings.config.seed))
    answers = Counter(str(one.metadata["answer"]) for one in entries if "answer" in one.metadata)
    replies = Counter(get_response(one.messages) for group in groups for one in group.episodes if not one.error)
    commonest = [text for counts in (answers, replies) for text, _ in counts.most_common(1)]
    results = []
    for reply in dict.fromkeys(["", "I don't know.", *commonest]):
        try:
            verdicts = await gather(rollouts.score_reply(entry, reply) for entry in entries)
        except Unavailable:
            break
        blank = Episode(segments=[], messages=[], ended="stop", token_limit=0)
        episodes = with_failure_totals([verdict.apply_to(blank) for verdict in verdicts])
        if any(episode.scores or episode.failure for episode in episodes):
            reward, passed = (
                fmean(episode.reward for episode in episodes),
                fmean(episode.passed for episode in episodes),
            )
            results.append({"reply": reply, "reward": reward, "passed": passed})
    return results
