"""Scores the model while it trains: on the project's held-out rows, and on the saved evals that it names."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from rnowflow.errors import Failed, Refused, Unavailable
from rnowflow.evaluation.held_out import measure_held_out
from rnowflow.evaluation.history import load_score, save_score, set_aside, tracked_metrics
from rnowflow.evaluation.periodic import PeriodicEval
from rnowflow.evaluation.plan import EvalPlan
from rnowflow.evaluation.provenance import provenance_of, unlike
from rnowflow.evaluation.results import Evaluation, Result, caveat, has_score, measures
from rnowflow.project.dataset import Dataset
from rnowflow.project.load import Project
from rnowflow.runs.folder import RunFolder
from rnowflow.runs.tracking import Tracking
from rnowflow.runtime import Workers
from rnowflow.training.recorder import Display
from rnowflow.utils.textfiles import display_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Exam:
    """Rows that a run scores its model on. The name of its own held-out rows is empty."""

    name: str
    project: Project
    data: Dataset
    plan: EvalPlan

    @property
    def label(self) -> str:
        return self.name or "held out"


@dataclass(frozen=True)
class Evaluator:
    """Runs the evals of a run. They report on it and are no part of it, so one without a score doesn't stop it."""

    project: Project
    periodic: Sequence[PeriodicEval]
    workers: Workers
    run: RunFolder
    tracking: Tracking
    display: Display

    async def held_out(self, step: int, label: str | None = None) -> Result | None:
        exam = _held_out_exam(self.project)
        return await self._score(exam, step, label) if exam else None

    async def whatever_is_due(self, step: int) -> None:
        every = self.project.settings.config.trainer.eval_step
        if step and every and step % every == 0:
            _say("held out", await self.held_out(step))
        for periodic in self.periodic:
            if step % periodic.every == 0:
                _say(periodic.name, await self._score(_periodic_exam(periodic), step, periodic.name))

    async def _score(self, exam: _Exam, step: int, label: str | None) -> Result | None:
        result = load_score(self.run, step, exam.name)
        if result is None or not has_score(result):
            result = await _take(exam, step, label, self.run, self.workers, self.display)
        if result:
            self.tracking.log_metrics(step, tracked_metrics(result, exam.name))
        return result


async def refresh_baselines(
    project: Project, periodic: Sequence[PeriodicEval], run: RunFolder, workers: Workers, display: Display
) -> None:
    """Make a resumed run's scores comparable with those to come. The learner must hold the starting weights.

    Scores from other rows or other code are set aside, and a missing score of step 0 is measured again.
    """
    published = False
    for exam in filter(None, [_held_out_exam(project), *map(_periodic_exam, periodic)]):
        _set_aside_outdated(exam, run)
        baseline = load_score(run, 0, exam.name)
        if run.checkpoints.steps() and not (baseline and has_score(baseline)):
            if not published:
                await workers.publish(0)
                published = True
            await _take(exam, 0, f"{exam.name or 'Held-out'}, before training", run, workers, display)
    if published:
        await workers.make_room()


def _set_aside_outdated(exam: _Exam, run: RunFolder) -> None:
    present = {"provenance": provenance_of(exam.project, exam.data, exam.plan)}
    scores = ((step, load_score(run, step, exam.name)) for step in run.evaluated_steps(exam.name))
    if outdated := {step: reasons for step, result in scores if result and (reasons := unlike(result, present))}:
        folder = display_path(set_aside(run, outdated, exam.name))
        why = "; ".join(next(iter(outdated.values())))
        message = "%s: earlier scores can't be compared with new ones, since %s. They have moved to %s."
        log.warning(message, exam.label, why, folder)


async def _take(
    exam: _Exam, step: int, label: str | None, run: RunFolder, workers: Workers, display: Display
) -> Result | None:
    await workers.published()
    async with workers.learners_turn(step) if exam.project.supervised else nullcontext():
        evaluation = await _measure(exam, label, run, workers, display)
    if evaluation is None:
        return None
    if step in run.evaluated_steps(exam.name):  # the episodes of an attempt that gave no score
        set_aside(run, [step], exam.name)
    save_score(run, step, evaluation, exam.name)
    if not has_score(evaluation.result):
        log.warning("%s, step %d: %s", exam.label, step, evaluation.result["no_score"])
    return evaluation.result


async def _measure(
    exam: _Exam, label: str | None, run: RunFolder, workers: Workers, display: Display
) -> Evaluation | None:
    try:
        async with workers.lent_to(exam.project) if exam.name else nullcontext(workers) as lent:
            with display.counting(label, len(exam.data)) if label else nullcontext(lambda: None) as advance:
                return await measure_held_out(exam.project, lent, exam.data, exam.plan, advance)
    except (Failed, Unavailable, Refused) as failure:
        if isinstance(failure, Refused) and not run.last_metrics():  # a mistake is best mended before any training
            raise
        log.warning("%s: %s", exam.label, failure)
        return None


def _held_out_exam(project: Project) -> _Exam | None:
    config, data = project.settings.config, project.held_out
    return (
        None if data is None else _Exam("", project, data.at_most(config.data.eval_rows, config.seed), EvalPlan())
    )


def _periodic_exam(periodic: PeriodicEval) -> _Exam:
    return _Exam(periodic.name, periodic.project, periodic.project.train, periodic.plan)


def _say(label: str, result: Result | None) -> None:
    if result and has_score(result):
        values = [f"{name} {value:.4g}" for name, value in measures(result).items() if "rewards/" not in name]
        log.info("%s  %s%s", label, "  ".join(values), f"  ({counts})" if (counts := caveat(result)) else "")
