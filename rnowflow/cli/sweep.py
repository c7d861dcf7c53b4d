"""A sweep: one run for each combination, under one tracked parent."""

from itertools import pairwise
from pathlib import Path

from rnowflow.cli import terminal
from rnowflow.cli.sweep_jobs import Job, run_jobs
from rnowflow.cli.watching import noted
from rnowflow.config.overrides import assignment
from rnowflow.config.validate import Settings
from rnowflow.errors import Problems, Refused
from rnowflow.evaluation.history import load_score
from rnowflow.evaluation.provenance import differences
from rnowflow.evaluation.results import Result, count_episodes, has_score, headline
from rnowflow.interfaces import RunInfo
from rnowflow.project.load import DEMO, Project, load_settings
from rnowflow.runs.folder import LAST, RunFolder, ensure_vacant, is_run, new_run_id, run_folder_for
from rnowflow.runs.tracking import State, Tracking
from rnowflow.utils.home import home
from rnowflow.utils.redaction import redact
from rnowflow.utils.textfiles import display_path


def sweep(project: Project, jobs: list[list[str]]) -> int:
    """`project` is loaded with the first job's overrides."""
    checked = _checked(project, jobs)
    jobs = [job for job, _ in checked]
    sweep_id = new_run_id(f"{redact(project.name)[:26]}-sweep")
    config = project.settings.config
    folder = run_folder_for(sweep_id, config.run.dir, None if project.folder == DEMO else project.folder)
    ensure_vacant(folder)
    common = set(jobs[0]).intersection(*jobs)
    labels = [
        " ".join(one for one in job if one not in common) or f"job {index}" for index, job in enumerate(jobs)
    ]

    info = RunInfo(
        name=redact(config.run.name or sweep_id),
        project=redact(project.name),
        parameters={"jobs": str(len(jobs))},
        home=home(),
    )
    tracking = Tracking(project.settings.tracker, info)
    parent = ["--parent", parent_id] if (parent_id := tracking.wait_for_id()) else []
    planned = []
    for index, ((job, settings), label) in enumerate(zip(checked, labels, strict=True)):
        own = folder / str(index)
        placed = [assignment("run.dir", str(own)), assignment("run.name", label.replace("${", "{"))]
        planned.append(Job(label, ["-d", str(project.folder), *parent, *job, *placed], own, settings))
    state: State = "failed"
    try:
        results = run_jobs(planned)
        state = "stopped" if results.stopped_by else "failed" if any(results.statuses) else "finished"
    finally:
        tracking.close(state)

    terminal.say()
    say_results(labels, folder)
    if results.stopped_by:
        return 128 + results.stopped_by
    return 2 if set(results.statuses) == {2} else int(any(results.statuses))


def _checked(project: Project, jobs: list[list[str]]) -> list[tuple[list[str], Settings]]:
    """Refuse a bad config before the first job spends an hour, and give each listed model a job."""
    problems, expanded, folders = Problems(), [], set()
    for job in jobs:
        with problems.collecting():
            config = (settings := load_settings(project.folder, job)).config
            folders.add(config.run.dir)
            paths = {"model.path": config.model.path, "teacher.path": config.teacher.path}
            # Each job becomes `last` in its turn, so what that means now is pinned.
            job += [assignment(key, str(RunFolder.find(LAST).path)) for key in paths if paths[key] == LAST]
            if isinstance(config.model.path, list):
                local = (
                    project.folder / path if (project.folder / path).is_dir() else path
                    for path in config.model.path
                )
                expanded += [([*job, assignment("model.path", str(path))], settings) for path in local]
            else:
                expanded.append((job, settings))
    problems.refuse_if_any()
    if len(folders) > 1:
        raise Refused("run.dir differs between the jobs", "give the sweep one folder; job N goes in its folder N")
    return expanded


def say_results(labels: list[str], folder: Path) -> None:
    rows, scores = [["job", "state", "last reward", "held-out", "folder"]], dict[str, Result]()
    for index, label in enumerate(labels):
        if not is_run(path := folder / str(index)):
            rows.append([label, "not started", "-", "-", "-"])
            continue
        run = RunFolder(path)
        last = run.last_metrics()
        counts = count_episodes(
            last.get("episodes/failed", 0), last.get("episodes/errors", 0), last.get("episodes/total", 0)
        )
        held_out = "-"
        if result := load_score(run, last.get("step", 0)):
            held_out = noted(headline(result)["value"], headline(result)["note"])
            if has_score(result):
                scores[label] = result
        rows.append([label, run.state(), noted(last.get("reward/mean"), counts), held_out, display_path(path)])
    terminal.say_table(rows)
    for (first, a), (label, b) in pairwise(scores.items()):
        if reasons := [reason for aspect, reason in differences(a, b).items() if aspect != "sampling"]:
            terminal.say(f"The held-out scores of {first} and {label} can't be compared: {'; '.join(reasons)}.")
