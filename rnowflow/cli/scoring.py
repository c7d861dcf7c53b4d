"""`eval`."""

import asyncio
import logging
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from rnowflow.cli import terminal
from rnowflow.cli.progress import TerminalDisplay
from rnowflow.errors import Refused
from rnowflow.evaluation.plan import EvalPlan, usual_temperature
from rnowflow.evaluation.results import Evaluation, Result, caveat, has_score, measures
from rnowflow.evaluation.saved import SavedEval
from rnowflow.evaluation.scoring import evaluate, has_rewards
from rnowflow.interfaces import RemoteEngine
from rnowflow.project.dataset import Dataset
from rnowflow.project.load import Project
from rnowflow.runs.meter import UsageMeter
from rnowflow.runtime.inference import start_rollouts
from rnowflow.workflows import loading

log = logging.getLogger(__name__)

_USUAL_PLAN = EvalPlan({1: usual_temperature(1)})
_COUNTS = {
    "truncated": "Cut off",
    "errors": "Left out, since they could not be scored",
    "failed": "Failed, and counted",
}


def load(
    folder: Path | None,
    overrides: list[str],
    model: str | None,
    api_url: str | None,
    file: Path | None,
    eval_id: str | None,
) -> tuple[Project, EvalPlan]:
    if eval_id is None:
        return loading.load_with_model(folder, overrides, model, api_url, file), _USUAL_PLAN
    if file:
        raise Refused("--eval-id and --file both choose the rows", "keep one of them")
    saved = SavedEval.find(eval_id)
    local = ["rollout=torch"] if model and not api_url else []
    return saved.load_project(folder, [*local, *loading.choosing(model, api_url), *overrides]), saved.plan


def amended(
    plan: EvalPlan,
    wanted: Mapping[int, bool],
    given: Mapping[int, float | None],
    for_all: float | None,
    **changes: Any,
) -> EvalPlan:
    """Whatever is None stays as the plan has it."""
    temperatures = {k: one if for_all is None else for_all for k, one in plan.sampling(wanted, given).items()}
    plan = replace(
        plan, temperatures=temperatures, **{key: one for key, one in changes.items() if one is not None}
    )
    if not temperatures:
        raise Refused("--no-pass1 leaves nothing to measure", "add --pass4, --pass8 or -k")
    if not all(map(math.isfinite, (plan.threshold, *temperatures.values()))):
        raise Refused("a temperature or the threshold is not a finite number", "give a number")
    try:
        re.compile(plan.answer_pattern or "")
    except re.error as error:
        raise Refused(f"--answer-pattern is not a regular expression: {error}", "correct it") from error
    if any(k > 1 and one == 0 for k, one in temperatures.items()):
        log.warning("At temperature 0 all attempts are alike, so pass@k is no more than pass@1.")
    return plan


def evaluate_model(project: Project, plan: EvalPlan, most: int | None, budget: float | None, as_json: bool) -> int:
    """Return the exit status, which is 1 if outages left no score."""
    project = project.pinned()
    config, data = project.settings.config, project.held_out or project.train
    if project.held_out is None:
        log.warning("The project has no held-out rows, so its training rows are scored.")
    if budget is not None and config.runtime.price_per_hour is None:
        log.warning("--max-billing is ignored, since runtime.price_per_hour is not set.")
    if plan != _USUAL_PLAN and (project.supervised or not has_rewards(project, data)):
        log.warning("No rewards are scored here, so the k's, temperatures and threshold have no effect.")
    data, meter = data.at_most(most or len(data), config.seed), UsageMeter(config.runtime.price_per_hour)

    evaluation = asyncio.run(_score(project, data, plan, lambda: meter.seconds_until(budget)))
    result: Result = {"model": project.model.path, "file": data.file} | evaluation.result | meter.reading()
    if has_score(result) and result["entries"] < result["planned_entries"]:
        log.warning(
            "--max-billing was reached after %d of %d entries, which may be the quickest.",
            result["entries"],
            result["planned_entries"],
        )
    try:
        result["id"] = SavedEval.save(project, data, plan, replace(evaluation, result=result)).id
    except OSError as error:
        log.warning("The eval could not be saved: %s", error)
    if as_json:
        terminal.say_json({key: value for key, value in result.items() if key not in ("per_entry", "taught")})
    elif has_score(result):
        _show(result)
    if has_score(result):
        return 0
    kept = f"\nIts episodes are kept: rnowflow episodes {result['id']}" if "id" in result else ""
    terminal.note(f"{result['no_score']}{kept}", "red")
    return 1


async def _score(project: Project, data: Dataset, plan: EvalPlan, seconds_left: Callable[[], float]) -> Evaluation:
    counting = TerminalDisplay().counting("Evaluating", len(data))
    if isinstance(project.settings.engine, RemoteEngine):
        if project.supervised or not has_rewards(project, data):
            raise Refused(
                "an endpoint can only be scored by rewards", "evaluate it on rows that name some", data.file
            )
        async with start_rollouts(project) as rollouts:
            with counting as advance:
                return await evaluate(project, rollouts, data, plan, advance, seconds_left())

    from rnowflow.evaluation.held_out import measure_held_out
    from rnowflow.runtime import start_workers

    async with start_workers(project, datetime.now().astimezone(), training=False) as workers:
        with counting as advance:
            return await measure_held_out(workers.project, workers, data, plan, advance, seconds_left)


def _show(result: Result) -> None:
    terminal.say(f"{result['model']} on {result['entries']:,} entries of {result['file']}\n")
    rows = [["", "value", "95% interval", ""]]
    for name, value in measures(result).items():
        bounds, temperature = result["intervals"].get(name), result.get("temperatures", {}).get(name)
        sampling = "" if temperature is None else f"temperature {temperature:g}" if temperature else "greedy"
        entries = sum(name in row for row in result["per_entry"].values())
        fewer = f"on {entries:,} entries" if 0 < entries < result["entries"] else ""
        notes = ", ".join(filter(None, [sampling, fewer, caveat(result) if len(rows) == 1 else ""]))
        rows.append([name, f"{value:.3f}", f"{bounds[0]:.3f} to {bounds[1]:.3f}" if bounds else "-", notes])
    terminal.say_table(rows)
    terminal.say()
    if "threshold" in result:
        terminal.say(f"An episode passes if every reward that decides a pass is at least {result['threshold']:g}.")
    for key, what in _COUNTS.items():
        if result.get(key):
            terminal.say(f"{what}: {result[key]:,} of {result.get('episodes', result['entries']):,}.")
    for kind, count in result["failures"].items():
        terminal.say(f"  {count:,} with {kind}")
    if "id" in result:
        terminal.say(f"Saved as {result['id']}")
        if "loss" not in result:
            terminal.say(f"To read its episodes: rnowflow episodes {result['id']}")
