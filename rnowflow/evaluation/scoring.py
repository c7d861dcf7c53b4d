"""Plays each entry as a plan says, and scores it."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

from rnowflow.clock import Clock, OutOfTime
from rnowflow.errors import Failed
from rnowflow.evaluation.estimators import answer_of, majority_at, pass_at
from rnowflow.evaluation.plan import Plan
from rnowflow.evaluation.results import Result, keyed, summarise
from rnowflow.project.dataset import Dataset
from rnowflow.project.load import Project
from rnowflow.rollouts.records import storable
from rnowflow.runtime.workers import Episodes
from rnowflow.sdk import get_response, text_of
from rnowflow.tasks import for_each, gather
from rnowflow.types import Entry, Episode

log = logging.getLogger(__name__)

_EPISODES_IN_FLIGHT = 256
_SAMPLES_KEPT = 3
_ERRORS_SHOWN = 5


def has_rewards(project: Project, data: Dataset) -> bool:
    return bool(data.reward_names or project.settings.config.reward.name)


async def evaluate(
    rollouts: Episodes, data: Dataset, plan: Plan, advance: Callable[[], None], seconds: float = math.inf
) -> Result:
    """Episodes that can't be scored are counted and left out, as is an entry from a k that it has too few for."""
    tally: Counter[str] = Counter()
    rows: dict[int, tuple[str, dict[str, float]]] = {}
    samples: dict[int, dict[str, Any]] = {}
    errors: dict[str, None] = {}

    async def play(key: str, entry: Entry, temperature: float) -> list[Episode]:
        # Seeded by what the entry says, so that a saved copy of some rows repeats their episodes.
        size, label = plan.size(plan.rounds[temperature]), f"eval {key} {temperature:g}"
        episodes = (await rollouts.group(replace(entry, index=0), size, label, temperature)).episodes
        scored = [one for one in episodes if one.error is None and one.scores]
        tally.update(episodes=size, errors=size - len(scored), truncated=sum(one.truncated for one in scored))
        for episode in episodes:
            if (episode.error or not episode.scores) and len(errors) < _ERRORS_SHOWN:
                errors[f"{data.file}:{entry.line}: {episode.error or 'the row names no rewards'}"] = None
        return scored

    async def score(numbered: tuple[int, tuple[str, Entry]]) -> None:
        position, (key, entry) = numbered
        rounds = await gather(play(key, entry, temperature) for temperature in plan.rounds)
        rows[position] = key, _measure(plan, rounds)
        if position < _SAMPLES_KEPT and rounds[0]:
            samples[position] = _sample(entry, rounds[0][0])
        advance()

    at_once = max(1, _EPISODES_IN_FLIGHT // sum(map(plan.size, plan.rounds.values())))
    with suppress(OutOfTime):
        async with Clock(seconds).running():
            await for_each(enumerate(keyed(data)), score, at_once)
    per_entry = {key: row for _, (key, row) in sorted(rows.items()) if row}
    if not per_entry:
        why = f"The first:\n{next(iter(errors))}" if errors else "The budget ran out first."
        raise Failed(f"No entry of {data.file} could be scored. {why}")
    for error in errors:
        log.warning("Left out of the score: %s", error)
    return summarise(per_entry) | {
        "entries": len(rows),
        **{name: tally[name] for name in ("episodes", "errors", "truncated")},
        "temperatures": {f"pass@{k}": one for k, one in sorted(plan.temperatures.items())},
        "threshold": plan.threshold,
        "samples": [samples[position] for position in sorted(samples)],
    }


def _measure(plan: Plan, rounds: Sequence[Sequence[Episode]]) -> dict[str, float]:
    row = {}
    for ks, episodes in zip(plan.rounds.values(), rounds, strict=True):
        passed = [min(one.scores.values()) >= plan.threshold for one in episodes]
        answers = [answer_of(get_response(one.messages), plan.answer_pattern) for one in episodes]
        for k in ks:
            if k <= len(episodes):
                row[f"pass@{k}"] = pass_at(k, passed)
            if 1 < k <= len(episodes):
                row[f"majority@{k}"] = majority_at(k, answers, passed)
    if episodes := rounds[0]:
        row["reward/mean"] = fmean(one.reward for one in episodes)
        for name in sorted({name for one in episodes for name in one.scores}):
            row[f"rewards/{name}"] = fmean(one.scores[name] for one in episodes if name in one.scores)
    return row


def _sample(entry: Entry, episode: Episode) -> dict[str, Any]:
    prompt = text_of(entry.messages[-1].get("content"))
    return {
        "entry": entry.index,
        "prompt": prompt,
        "messages": storable(episode.messages),
        "total": episode.reward,
    }
