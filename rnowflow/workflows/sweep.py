"""Sweeps: one run for each combination of overrides, tracked under one parent."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from rnowflow.config.overrides import assignment
from rnowflow.config.validate import Settings
from rnowflow.errors import Problems, Refused
from rnowflow.evaluation.history import load_score
from rnowflow.evaluation.provenance import differences
from rnowflow.evaluation.results import Result, has_score, headline
from rnowflow.interfaces import RunInfo
from rnowflow.project.load import DEMO, load_settings
from rnowflow.project.project import Project
from rnowflow.runs.folder import LAST, RunFolder, ensure_vacant, is_run, new_run_id, run_folder_for
from rnowflow.runs.tracking import State, Tracking
from rnowflow.utils.home import home
from rnowflow.utils.redaction import redact
from rnowflow.workflows.background import announce
from rnowflow.workflows.sweep_jobs import Job, SweepListener, run_jobs


@dataclass(frozen=True)
class JobResult:
    """How far one job of a sweep has got. A job that has not started has no run id and no folder."""

    label: str
    overrides: list[str]
    run_id: str | None
    state: str
    folder: Path | None
    last_metrics: dict[str, Any]
    held_out: Result | None

    @classmethod
    def read(cls, label: str, overrides: list[str], folder: Path) -> Self:
        if not is_run(folder):
            return cls(label, overrides, None, "not started", None, {}, None)
        run = RunFolder(folder)
        metrics = run.last_metrics()
        held_out = load_score(run, metrics.get("step", 0))
        return cls(label, overrides, run.record()["id"], run.state(), folder, metrics, held_out)

    def summary(self) -> dict[str, Any]:
        return {
            "overrides": self.overrides,
            "id": self.run_id,
            "state": self.state,
            "dir": self.folder and str(self.folder),
            "reward": self.last_metrics.get("reward/mean"),
            "held_out": headline(self.held_out) if self.held_out else None,
        }


@dataclass(frozen=True)
class SweepResult:
    """A sweep that has ended. It has failed if any of its jobs has."""

    id: str
    folder: Path
    state: State
    jobs: list[JobResult]
    exit_statuses: list[int]
    stopped_by: int | None
    """The signal that stopped the sweep, if one did."""

    def summary(self) -> dict[str, Any]:
        """Return the keys of `rnowflow -m --json`."""
        jobs = [job.summary() for job in self.jobs]
        return {"id": self.id, "state": self.state, "dir": str(self.folder), "jobs": jobs}


def run_sweep(
    project: Project, combinations: Sequence[list[str]], listener: SweepListener | None = None
) -> SweepResult:
    """Train one run for each list of overrides. `project` must have been loaded with the first of them."""
    checked = _check_and_expand(project, combinations)
    config = project.settings.config
    sweep_id = new_run_id(f"{redact(project.name)[:26]}-sweep")
    folder = run_folder_for(sweep_id, config.run.dir, None if project.folder == DEMO else project.folder)
    ensure_vacant(folder)

    info = RunInfo(
        name=redact(config.run.name or sweep_id),
        project=redact(project.name),
        parameters={"jobs": str(len(checked))},
        home=home(),
    )
    tracking = Tracking(project.settings.tracker, info)
    jobs = _plan_jobs(project, checked, folder, tracking.wait_for_id())

    def read_results() -> list[JobResult]:
        return [JobResult.read(job.label, job.overrides, job.folder) for job in jobs]

    def on_first_run(run: Path) -> None:
        announce(run, jobs=[job.summary() for job in read_results()])

    state: State = "failed"
    try:
        exits = run_jobs(jobs, listener or SweepListener(), on_first_run)
        state = "stopped" if exits.stopped_by else "failed" if any(exits.statuses) else "finished"
    finally:
        tracking.close(state)
    return SweepResult(sweep_id, folder, state, read_results(), exits.statuses, exits.stopped_by)


def incomparable_scores(jobs: Sequence[JobResult]) -> list[tuple[str, str, list[str]]]:
    """Return the labels of neighbouring jobs whose held-out scores were measured differently, with the reasons."""
    scores = [(job.label, job.held_out) for job in jobs if job.held_out and has_score(job.held_out)]
    return [
        (label_a, label_b, reasons)
        for (label_a, a), (label_b, b) in pairwise(scores)
        if (reasons := [reason for aspect, reason in differences(a, b).items() if aspect != "sampling"])
    ]


def _check_and_expand(project: Project, combinations: Sequence[list[str]]) -> list[tuple[list[str], Settings]]:
    """Refuse any bad config before the first job spends an hour, and give each listed model a job of its own."""
    problems, expanded, run_dirs = Problems(), [], set()
    for overrides in combinations:
        with problems.collecting():
            settings = load_settings(project.folder, overrides)
            config = settings.config
            run_dirs.add(config.run.dir)
            # Each job becomes `last` when it starts, so `last` is resolved before any does.
            paths = {"model.path": config.model.path, "teacher.path": config.teacher.path}
            pinned = [assignment(key, str(RunFolder.find(LAST).path)) for key in paths if paths[key] == LAST]
            if not isinstance(config.model.path, list):
                expanded.append(([*overrides, *pinned], settings))
                continue
            for name in config.model.path:
                model = project.folder / name if (project.folder / name).is_dir() else name
                expanded.append(([*overrides, *pinned, assignment("model.path", str(model))], settings))
    problems.refuse_if_any()
    if len(run_dirs) > 1:
        raise Refused("run.dir differs between the jobs", "give the sweep one folder; job N goes in its folder N")
    return expanded


def _plan_jobs(
    project: Project, checked: Sequence[tuple[list[str], Settings]], folder: Path, tracker_parent: str | None
) -> list[Job]:
    shared = set.intersection(*(set(overrides) for overrides, _ in checked))
    flags = ["-d", str(project.folder), *(["--parent", tracker_parent] if tracker_parent else [])]
    jobs = []
    for index, (overrides, settings) in enumerate(checked):
        label = " ".join(override for override in overrides if override not in shared) or f"job {index}"
        run_dir = folder / str(index)
        placement = [assignment("run.dir", str(run_dir)), assignment("run.name", label.replace("${", "{"))]
        jobs.append(Job(label, overrides, [*flags, *overrides, *placement], run_dir, settings))
    return jobs
