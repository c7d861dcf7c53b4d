"""Plays each entry as a plan says, and scores it."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

from rnowflow.errors import Failed
from rnowflow.evaluation.episodes import Record, record_of
from rnowflow.evaluation.estimators import answer_of, majority_at, pass_at
from rnowflow.evaluation.plan import EvalPlan
from rnowflow.evaluation.provenance import provenance_of
from rnowflow.evaluation.results import MAX_LOST_SHARE, Evaluation, Result, keyed, summarise, without_score
from rnowflow.project.dataset import Dataset
from rnowflow.project.load import Project
from rnowflow.rollouts.failures import FailureTally
from rnowflow.rollouts.rubric import Rubric
from rnowflow.runtime.workers import Episodes
from rnowflow.sdk import get_response, text_of
from rnowflow.types import Entry, Episode, Failure
from rnowflow.utils.clock import Clock, EpisodeTimeout
from rnowflow.utils.tasks import for_each, gather

log = logging.getLogger(__name__)

_EPISODES_IN_FLIGHT = 256
_SAMPLES_KEPT = 3


class _TooManyLost(Exception):
    """No outcome of the remaining episodes could still give a score."""


def has_rewards(project: Project, data: Dataset) -> bool:
    return bool(data.reward_names or project.settings.config.reward.name)


async def evaluate(
    project: Project,
    rollouts: Episodes,
    data: Dataset,
    plan: EvalPlan,
    advance: Callable[[], None],
    seconds: float = math.inf,
) -> Evaluation:
    """Play and score the rows that have rewards, for at most `seconds`."""
    for_all = [name] if (name := project.settings.config.reward.name) else []
    entries = [(key, entry) for key, entry in keyed(data) if entry.rewards or for_all]
    if skipped := len(data) - len(entries):
        log.warning(
            "%d of the %d rows of %s name no rewards, so they are not scored.", skipped, len(data), data.file
        )
    per_entry = sum(map(plan.size, plan.rounds.values()))
    played: dict[int, list[Record]] = {}
    tally, started = FailureTally(), time.time()

    async def play(key: str, entry: Entry, temperature: float) -> list[Record]:
        # Seeded by what the entry says, so that a saved copy of some rows repeats their episodes.
        size, label = plan.size(plan.rounds[temperature]), f"eval {key} {temperature:g}"
        group = await rollouts.group(replace(entry, index=0), size, label, temperature)
        records = []
        for sample, episode in enumerate(map(_held_against_model, group.episodes)):
            tally.add(episode, f"{data.file}:{entry.line}")
            records.append(record_of(episode, key, entry, sample, temperature, plan.threshold, for_all))
        return records

    async def score(position: int) -> None:
        rounds = await gather(play(*entries[position], temperature) for temperature in plan.rounds)
        played[position] = [record for records in rounds for record in records]
        advance()
        if tally.left_out.total() > MAX_LOST_SHARE * per_entry * len(entries):
            raise _TooManyLost

    with suppress(EpisodeTimeout, _TooManyLost):
        async with Clock(seconds).running():
            await for_each(range(len(entries)), score, max(1, _EPISODES_IN_FLIGHT // per_entry))
    if not played:
        raise Failed(f"No entry of {data.file} could be scored. The budget ran out first.")
    records = [record for position in sorted(played) for record in played[position]]
    rubric = Rubric(project)
    penalties = rubric.penalties(record["rewards"] for record in records)
    rubric.warn_of_guesses(penalties)
    records = with_passes(records, rubric, penalties, plan.threshold)
    result = measure(records, plan) | circumstances(project, data, plan, len(entries), started)
    return Evaluation(result | {"penalties": penalties}, records)


def with_passes(
    records: Sequence[Record], rubric: Rubric, penalties: Mapping[str, bool], threshold: float
) -> list[Record]:
    """Decide each scored episode's pass again, with the same rewards taken for penalties in all of them."""

    def decided(record: Record) -> Record:
        scores = [record["rewards"][name] for name in rubric.deciders(record["rewards"], penalties)]
        passed = bool(scores) and min(scores) >= threshold
        return record | {"outcome": "passed" if passed else "wrong", "passed": passed}

    return [decided(record) if record["outcome"] in ("passed", "wrong") else record for record in records]


def circumstances(project: Project, data: Dataset, plan: EvalPlan, planned: int, started: float) -> Result:
    """What a result records about the eval that `started` at this time, besides its scores and counts."""
    return {
        "planned_entries": planned,
        "also_trained_on": sum(entry.line in project.leaked_lines for entry in data)
        if project.leaked_lines
        else 0,
        "provenance": provenance_of(project, data, plan, started),
    }


def measure(records: Sequence[Record], plan: EvalPlan) -> Result:
    """Score an eval's episodes. A failed one counts as wrong, and one that was lost to an outage is left out."""
    outcomes = Counter(record["outcome"] for record in records)
    counted = [record for record in records if record["outcome"] != "lost"]
    result = {
        "entries": len({record["key"] for record in records}),
        "episodes": len(records),
        "failed": outcomes["failed"],
        "failures": dict(Counter(record["failure"] for record in records if record["failure"]).most_common()),
        "errors": outcomes["lost"],
        "truncated": sum(record["ended"] in ("length", "context") for record in counted),
        "temperatures": {f"pass@{k}": temperature for k, temperature in sorted(plan.temperatures.items())},
        "threshold": plan.threshold,
    }
    if outcomes["lost"] > MAX_LOST_SHARE * len(records):
        return without_score(
            result, next(record for record in records if record["outcome"] == "lost")["errors"][0]
        )

    entries: dict[str, dict[float, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in counted:
        entries[record["key"]][record["temperature"]].append(record)
    floors = _floors(counted)
    rows = {key: _measure_entry(rounds, plan, floors) for key, rounds in entries.items()}
    first = next(iter(plan.rounds))
    samples = [_sample(rounds[first][0]) for rounds in list(entries.values())[:_SAMPLES_KEPT] if rounds[first]]
    return summarise({key: row for key, row in rows.items() if row}) | result | {"samples": samples}


def _held_against_model(episode: Episode) -> Episode:
    """Only an outage leaves an episode out of a score. A prompt that a model can't take counts as failed."""
    if episode.error is None or episode.ended == "unavailable":
        return episode
    return replace(episode, error=None, failure=Failure("the model can't take the prompt", episode.error))


def _floors(records: Sequence[Record]) -> dict[str, float]:
    """What a failed episode earns in each mean: the lowest of 0 and the eval's values, so failing never pays."""
    floors: dict[str, float] = {}
    for record in records:
        totals = {} if record["outcome"] == "failed" else {"reward/mean": record["total"]}
        for name, value in (
            totals | {f"rewards/{name}": score for name, score in record["rewards"].items()}
        ).items():
            floors[name] = min(floors.get(name, 0.0), value)
    return floors


def _measure_entry(
    rounds: dict[float, list[Record]], plan: EvalPlan, floors: dict[str, float]
) -> dict[str, float]:
    row = {}
    for temperature, ks in plan.rounds.items():
        passed = [record["outcome"] == "passed" for record in rounds[temperature]]
        answers = [
            answer_of(get_response(record["messages"]), plan.answer_pattern) for record in rounds[temperature]
        ]
        for k in ks:
            if k <= len(passed):
                row[f"pass@{k}"] = pass_at(k, passed)
            if 1 < k <= len(passed):
                row[f"majority@{k}"] = majority_at(k, answers, passed)
    if earned := [_earned(record, floors) for record in rounds[next(iter(plan.rounds))]]:
        for name in sorted({name for values in earned for name in values}):
            row[name] = fmean(values[name] for values in earned if name in values)
    return row


def _earned(record: Record, floors: dict[str, float]) -> dict[str, float]:
    """An episode's part in each mean. A reward that never ran for it earns nothing, and is still in the mean."""
    failed = record["outcome"] == "failed"
    names = ["reward/mean", *(f"rewards/{name}" for name in record["reward_names"])]
    earned = {name: floors[name] if failed else 0.0 for name in names if name in floors}
    earned |= {f"rewards/{name}": score for name, score in record["rewards"].items()}
    return earned if failed else earned | {"reward/mean": record["total"]}


def _sample(record: Record) -> dict[str, Any]:
    asked = [
        message for message in record["messages"][: record["prompt_messages"]] if message["role"] != "assistant"
    ]
    prompt = text_of(asked[-1].get("content")) if asked else ""
    return {"entry": record["entry"], "prompt": prompt, "messages": record["messages"], "total": record["total"]}
