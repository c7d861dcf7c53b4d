"""Plans a project's GPU memory without a GPU or weights, for its own model or for every preset."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from rnowflow.config.engines import assuming_gpus
from rnowflow.config.groups import config_groups
from rnowflow.errors import Problem, Refused
from rnowflow.interfaces import GIB, RemoteEngine
from rnowflow.project.load import DEMO, load_project, project_or_demo
from rnowflow.project.project import Project
from rnowflow.project.thinking import check_room_to_answer
from rnowflow.runs.sources import ModelSource
from rnowflow.runtime.fitting import planner_for
from rnowflow.runtime.planning import Gpus, Plan, Planner, advice
from rnowflow.utils.machine import this_machine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlanReport:
    """A memory plan, with what it changed if it fits, or with why it doesn't and what would."""

    plan: Plan
    notes: list[str]
    problem: Problem | None

    def summary(self) -> dict[str, Any]:
        """Return the keys of `plan --json`."""
        return self.plan.summary() | {"notes": self.notes, "problem": self.problem and asdict(self.problem)}


@dataclass(frozen=True)
class PresetPlans:
    """How one preset model would train a project."""

    preset: str
    context_window: int
    """The configured window, which a plan may have shortened."""
    plans: dict[str, Plan | None]
    """The plan for each set of GPUs, or None where the model doesn't fit."""
    smallest: Gpus | None
    """The smallest rentable set of GPUs that the model fits."""


def plan_project(
    folder: Path | None, overrides: list[str], gpus: str | None, host_gib: float | None
) -> PlanReport:
    """Plan a run on `gpus`, such as "8x80". The default is this machine's GPUs."""
    hardware = Gpus.parse(gpus, host_gib) if gpus is not None else _local_gpus(host_gib)
    with assuming_gpus(gpus is not None):
        planner = _planner_with_tokenizer(_load(folder, overrides))
        plan = planner.plan(hardware)
        if plan.fits:
            return PlanReport(plan, advice.notes(planner, plan), None)
        return PlanReport(plan, [], advice.refusal(planner, plan).problems.found[0])


def plan_presets(
    folder: Path | None, overrides: list[str], gpus: Sequence[str], host_gib: float | None
) -> list[PresetPlans]:
    """Plan every preset on each of `gpus`. The rows' lengths are estimated, so no tokenizer is downloaded."""
    hardware = [Gpus.parse(text, host_gib) for text in gpus] or [_local_gpus(host_gib)]
    with assuming_gpus(bool(gpus)):
        project = _load(folder, overrides)
        return [_plan_preset(project, preset, hardware) for preset in config_groups()["model"]]


def _plan_preset(project: Project, preset: str, hardware: Sequence[Gpus]) -> PresetPlans:
    settings = project.settings.overridden(f"model={preset}")
    source = ModelSource(str(settings.config.model.path))
    planner = planner_for(replace(project, settings=settings, models=[source]))
    plans: dict[str, Plan | None] = dict.fromkeys(map(str, hardware))
    for gpus in hardware:
        with suppress(Refused):
            if (plan := planner.plan(gpus)).fits:
                plans[str(gpus)] = plan
    return PresetPlans(
        preset, settings.config.rollout.max_context_window, plans, advice.smallest_hardware(planner)
    )


def _local_gpus(host_gib: float | None) -> Gpus:
    if not (machine := this_machine()).gpus:
        raise Refused("this machine has no GPU to plan for", "name the GPUs, as in --gpus 8x80")
    return Gpus.of([replace(machine, memory=int(host_gib * GIB)) if host_gib else machine], None, None)


def _load(named_folder: Path | None, overrides: list[str]) -> Project:
    if (folder := project_or_demo(named_folder)) == DEMO and named_folder is None:
        log.info("There is no project in this folder, so the bundled demo is planned.")
    project = load_project(folder, overrides)
    if isinstance(project.settings.engine, RemoteEngine):
        raise project.settings.engine.training_refusal()
    if project.settings.config.runtime.device == "cpu":
        raise Refused("runtime.device is cpu, so the run would use no GPU", "add runtime.device=auto")
    return project


def _planner_with_tokenizer(project: Project) -> Planner:
    """Measure the rows with the tokenizer if it loads. Offline, only a preset's shape is known."""
    try:
        chat = project.load_format(datetime.now().astimezone())
    except Refused as refusal:
        log.warning("The rows' lengths are estimated, since %s.", refusal.problems.found[0].cause.rstrip("."))
        return planner_for(project)
    if project.settings.config.samples:
        check_room_to_answer(project.settings.config.rollout, chat)
    return planner_for(project, chat)
