"""Prints the memory planner's results for `plan`."""

import logging
from contextlib import suppress
from dataclasses import fields, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from rnowflow.cli import terminal
from rnowflow.config.groups import config_groups
from rnowflow.config.implied import on_rented_gpus
from rnowflow.errors import Refused
from rnowflow.interfaces import GIB, RemoteEngine
from rnowflow.project.load import DEMO, Project, load_project, project_or_demo
from rnowflow.project.thinking import check_room_to_answer
from rnowflow.runs.sources import ModelSource
from rnowflow.runtime.fitting import planner_for
from rnowflow.runtime.planning import Gpus, Plan, Planner, advice
from rnowflow.runtime.planning.usage import Usage
from rnowflow.utils.machine import this_machine

log = logging.getLogger(__name__)


def show_plan(
    folder: Path | None, overrides: list[str], spellings: list[str], host_gib: float | None, *, as_json: bool
) -> int:
    if len(spellings) > 1:
        raise Refused("--gpus is given several times", "give it once, or add --presets to compare them")
    (gpus,) = _hardware(spellings, host_gib)
    with on_rented_gpus(bool(spellings)):
        planner = _planner(_load(folder, overrides))
        plan = planner.plan(gpus)
        refusal = None if plan.fits else advice.refusal(planner, plan)
        notes = advice.notes(planner, plan) if plan.fits else []
    if as_json:
        problem = refusal.problems.found[0] if refusal else None
        terminal.say_json(plan.summary() | {"notes": notes, "problem": problem and vars(problem)})
    else:
        _say_plan(plan)
    for note in notes:
        terminal.note(f"note: {note}", "yellow")
    if refusal:
        terminal.note(str(refusal))
    return 2 if refusal else 0


def compare_presets(
    folder: Path | None, overrides: list[str], spellings: list[str], host_gib: float | None, *, as_json: bool
) -> int:
    """Each row is a preset. The rows' lengths are estimated, so that no tokenizer has to be downloaded."""
    hardware, rows = _hardware(spellings, host_gib), []
    with on_rented_gpus(bool(spellings)):
        project = _load(folder, overrides)
        for preset in config_groups()["model"]:
            settings = project.settings.overridden(f"model={preset}")
            source = ModelSource(str(settings.config.model.path))
            rows.append({"model": preset} | _row(replace(project, settings=settings, models=[source]), hardware))
    return terminal.say_rows(rows, as_json, "No preset is installed.")


def _row(project: Project, hardware: list[Gpus]) -> dict[str, Any]:
    planner, cells = planner_for(project), dict.fromkeys(map(str, hardware), "no")
    for gpus in hardware:
        with suppress(Refused):
            if (plan := planner.plan(gpus)).fits:
                cells[str(gpus)] = _in_brief(plan, project)
    return cells | {"smallest": str(advice.smallest_hardware(planner) or "none")}


def _in_brief(plan: Plan, project: Project) -> str:
    window = plan.settings.config.rollout.max_context_window
    traits = {
        plan.engine or "yes": True,
        f"TP {plan.tensor_parallel}": plan.tensor_parallel > 1,
        "split": bool(plan.samplers) and not plan.shares_gpus,
        "offload": plan.offloads,
        f"{window // 1024}k": window < project.settings.config.rollout.max_context_window,
    }
    return ", ".join(trait for trait, applies in traits.items() if applies)


def _hardware(spellings: list[str], host_gib: float | None) -> list[Gpus]:
    if spellings:
        return [Gpus.parse(spelling, host_gib) for spelling in spellings]
    if not (machine := this_machine()).gpus:
        raise Refused("this machine has no GPU to plan for", "name some, as in --gpus 8x80")
    return [Gpus.of([replace(machine, memory=int(host_gib * GIB)) if host_gib else machine], None, None)]


def _load(named_folder: Path | None, overrides: list[str]) -> Project:
    if (folder := project_or_demo(named_folder)) == DEMO and named_folder is None:
        log.info("There is no project in this folder, so the bundled demo is planned.")
    project = load_project(folder, overrides)
    if isinstance(project.settings.engine, RemoteEngine):
        raise project.settings.engine.training_refusal()
    if project.settings.config.runtime.device == "cpu":
        raise Refused("runtime.device is cpu, so the run would use no GPU", "add runtime.device=auto")
    return project


def _planner(project: Project) -> Planner:
    """A preset's shape is known without the Hub, but its tokenizer is not."""
    try:
        chat = project.load_format(datetime.now().astimezone())
    except Refused as refusal:
        log.warning("The rows' lengths are estimated, since %s.", refusal.problems.found[0].cause.rstrip("."))
        return planner_for(project)
    if project.settings.config.samples:
        check_room_to_answer(project.settings.config.rollout, chat)
    return planner_for(project, chat)


def _say_plan(plan: Plan) -> None:
    config, gpus = plan.settings.config, plan.gpus
    verdict = "fits" if plan.fits else "doesn't fit"
    terminal.say(f"{config.model.path} with {config.algorithm.name} and {config.model.tuning} {verdict} {gpus}.\n")
    facts = [["learner ranks", str(plan.gpus_of("learner"))]]
    if plan.samplers:
        sharing = "no" if not plan.shares_gpus else "at once" if config.rollout.max_staleness else "in turn"
        facts += [
            ["engine", str(plan.engine)],
            ["samplers", str(plan.samplers)],
            ["tensor parallelism", str(plan.tensor_parallel)],
            ["on the learner's GPUs", sharing],
            ["learner offloaded", "while sampling" if plan.offloads else "no"],
            ["cache of a sampler", f"{plan.cache_tokens:,} tokens"],
        ]
    terminal.say_table(
        [
            *facts,
            ["longest sequence", f"{plan.workload.context:,} tokens"],
            ["peak on a GPU", f"{plan.peak / GIB:.1f} GiB of {gpus.usable / GIB:.1f} usable"],
            ["weights in a host's RAM", f"{plan.host_bytes / GIB:.1f} GiB"],
        ]
    )
    kinds = [field.name for field in fields(Usage)]
    for group in plan.groups:
        rows = [
            [
                f"GiB on {'each of ' * (group.count > 1)}{group.count} GPU{'s' * (group.count > 1)}",
                "",
                *kinds,
                "total",
            ]
        ]
        for phase in ("sampling", "training") if plan.samplers else ("training",):
            for role, tenant in group.tenants.items():
                usage = getattr(tenant, phase)
                sizes = (*(getattr(usage, kind) for kind in kinds), usage.total)
                rows.append([f"while {phase}", role, *(f"{size / GIB:.1f}" if size else "-" for size in sizes)])
        terminal.say()
        terminal.say_table(rows)
