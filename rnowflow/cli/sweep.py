"""Prints a sweep's progress and its table of results, for both forms of the training command."""

from collections.abc import Sequence

from rnowflow.cli import terminal
from rnowflow.evaluation.results import count_episodes, headline
from rnowflow.project.project import Project
from rnowflow.utils.textfiles import display_path
from rnowflow.workflows.sweep import JobResult, incomparable_scores, run_sweep
from rnowflow.workflows.sweep_jobs import SweepListener


class _TerminalListener(SweepListener):
    def job_launched(self, number: int, total: int, label: str) -> None:
        terminal.note(f"\nJob {number} of {total}: {label}", "bold")

    def job_output(self, number: int, line: str) -> None:
        terminal.note(f"[{number}] {line}")


def train_sweep(project: Project, combinations: Sequence[list[str]], *, as_json: bool) -> int:
    """Run a sweep, print its results, and return the exit status, which is 2 if every job refused its input."""
    result = run_sweep(project, combinations, _TerminalListener())
    if as_json:
        terminal.say_json(result.summary())
    else:
        terminal.say()
        say_jobs(result.jobs)
    if result.stopped_by:
        return 128 + result.stopped_by
    return 2 if set(result.exit_statuses) == {2} else int(any(result.exit_statuses))


def say_jobs(jobs: Sequence[JobResult]) -> None:
    terminal.say_table([["job", "state", "last reward", "held-out", "folder"], *map(_row, jobs)])
    for first, second, reasons in incomparable_scores(jobs):
        terminal.say(f"The held-out scores of {first} and {second} can't be compared: {'; '.join(reasons)}.")


def _row(job: JobResult) -> list[str]:
    if job.folder is None:
        return [job.label, job.state, "-", "-", "-"]
    metrics, held_out = job.last_metrics, "-"
    counts = count_episodes(*(metrics.get(f"episodes/{key}", 0) for key in ("failed", "errors", "total")))
    if job.held_out:
        score = headline(job.held_out)
        held_out = terminal.with_note(score["value"], score["note"])
    reward = terminal.with_note(metrics.get("reward/mean"), counts)
    return [job.label, job.state, reward, held_out, display_path(job.folder)]
