"""Brings two stored scores to one standard, so that their difference is the models' and not the graders'."""

import asyncio
import logging
import shlex
from dataclasses import replace

from rnowflow.errors import Failed, Refused
from rnowflow.evaluation.episodes import Record, grade_of, read_episodes
from rnowflow.evaluation.lookup import StoredScore
from rnowflow.evaluation.plan import EvalPlan
from rnowflow.evaluation.provenance import GRADING, differences, provenance_of
from rnowflow.evaluation.results import Result, has_score, keyed
from rnowflow.evaluation.saved import SavedEval
from rnowflow.evaluation.scoring import measure, with_passes
from rnowflow.project.dataset import Dataset
from rnowflow.project.load import Project
from rnowflow.rollouts.failures import FailureTally
from rnowflow.rollouts.rescoring import can_rescore, start_rescoring
from rnowflow.rollouts.rubric import Rubric
from rnowflow.utils.redaction import is_redacted
from rnowflow.utils.seeds import derive_seed
from rnowflow.utils.tasks import for_each
from rnowflow.utils.textfiles import display_path

log = logging.getLogger(__name__)

_AT_ONCE = 64
_UNFINISHED = ("timeout", "aborted", "unavailable", "bad_prompt")
"""An episode that ended in one of these ways never reached its rewards."""


class _CannotRescore(Exception):
    """The stored episodes don't hold all that the rewards need."""


def on_equal_terms(a: StoredScore, b: StoredScore) -> tuple[Result, Result]:
    """Return results of A and B whose shared entries can be compared, or refuse.

    If they were graded differently, their stored replies are graded again with the present rewards of B's project.
    The sampling settings may differ, since they are part of what is compared.
    """
    for score in (a, b):
        if not has_score(score.result):
            raise Refused(
                f"{score.label}: {score.result['no_score']}", "evaluate it again once the outage is over"
            )
    if not a.result["per_entry"].keys() & b.result["per_entry"].keys():
        cause = f"{a.label} and {b.label} have no entry and measure in common"
        raise Refused(cause, "score both on the same rows: rnowflow eval --eval-id ID --model OTHER")
    found = differences(a.result, b.result)
    obstacles = {aspect: reason for aspect, reason in found.items() if aspect not in ("rows", "sampling")}
    if not obstacles:
        return a.result, b.result
    cause = f"A and B can't be compared, since {'; '.join(obstacles.values())}"
    if not GRADING.issuperset(obstacles):
        raise Refused(cause, _how_to_repeat(a, b))
    try:
        results = _rescored(a, b, "; ".join(obstacles.values()))
    except _CannotRescore as obstacle:
        raise Refused(
            f"{cause}, and the replies can't be scored again: {obstacle}", _how_to_repeat(a, b)
        ) from None
    for result in results:
        if not has_score(result):
            raise Failed(f"The stored replies could not be scored again. {result['no_score']}")
    return results


def _rescored(a: StoredScore, b: StoredScore, why: str) -> tuple[Result, Result]:
    try:
        project, data = b.load_project()
    except Refused as refusal:
        raise _CannotRescore(f"B's project can't be loaded: {refusal.problems.found[0].cause}") from refusal
    shared = a.result["per_entry"].keys() & b.result["per_entry"].keys()
    if data is None or not shared <= {key for key, _ in keyed(data)}:
        raise _CannotRescore("B's rows have changed since it was scored")
    standard = _plan_of(b)
    present = {"provenance": provenance_of(project, data, standard)}

    sides = []
    for name, score in zip("AB", (a, b), strict=True):
        if not score.episodes_file.is_file():
            raise _CannotRescore(f"{display_path(score.episodes_file)} is missing")
        records = read_episodes(score.episodes_file)
        if regraded := not GRADING.isdisjoint(differences(score.result, present)):
            records = [record for record in records if record["key"] in shared]
            _check_rescorable(project, data, records)
            message = (
                "Since %s, the %d stored replies of %s are scored again, with the rewards that are now in %s."
            )
            log.warning(message, why, len(records), name, project.folder)
            records = asyncio.run(_regrade(project, data, records, standard.threshold))
        sides.append((score, records, regraded))

    # A reward that is no penalty in one eval is none in the other.
    rubric = Rubric(project)
    penalties = rubric.penalties(record["rewards"] for _, records, _ in sides for record in records)
    rubric.warn_of_guesses(penalties)
    results = []
    for score, records, regraded in sides:
        decided = with_passes(records, rubric, penalties, standard.threshold)
        if decided == records and not regraded:
            results.append(score.result)
            continue
        if not regraded:
            log.warning("Since %s, the passes of %s are decided again, by the scores of both.", why, score.label)
        plan = replace(_plan_of(score), threshold=standard.threshold, answer_pattern=standard.answer_pattern)
        results.append(measure(decided, plan) | {"provenance": score.result["provenance"], "rescored": True})
    return results[0], results[1]


def _check_rescorable(project: Project, data: Dataset, records: list[Record]) -> None:
    entries = dict(keyed(data))
    for record in records:
        if record["ended"] in _UNFINISHED:
            continue
        turns = [message for message in record["messages"] if message["role"] in ("assistant", "tool")]
        if is_redacted(str(turns)):
            raise _CannotRescore("a secret in them was not stored")
        if not can_rescore(project, entries[record["key"]], record["messages"]):
            raise _CannotRescore(
                "the rewards need what was not stored: a sandbox's files, an image or raw thinking"
            )


async def _regrade(project: Project, data: Dataset, records: list[Record], threshold: float) -> list[Record]:
    entries, regraded, tally = dict(keyed(data)), list(records), FailureTally()
    for_all = [name] if (name := project.settings.config.reward.name) else []

    async with start_rescoring(project) as rescore:

        async def regrade(position: int) -> None:
            if (record := records[position])["ended"] not in _UNFINISHED:
                entry = entries[record["key"]]
                episode = await rescore(entry, record["messages"], derive_seed(0, record["key"], record["sample"]))
                tally.add(episode, f"{data.file}:{entry.line}")
                regraded[position] = record | grade_of(episode, [*entry.rewards, *for_all], threshold)

        await for_each(range(len(records)), regrade, _AT_ONCE)
    return regraded


def _plan_of(score: StoredScore) -> EvalPlan:
    return score.owner.plan if isinstance(score.owner, SavedEval) else EvalPlan()


def _how_to_repeat(a: StoredScore, b: StoredScore) -> str:
    if saved := next((score.owner for score in (b, a) if isinstance(score.owner, SavedEval)), None):
        command = f"rnowflow eval --eval-id {shlex.quote(display_path(saved.path))} --model MODEL"
    else:
        command = "rnowflow eval --model MODEL"
    return f"evaluate both models again in one project, each with `{command}`, and compare those"
