"""`check` and `data stats`."""

from pathlib import Path
from typing import Any

from rnowflow.cli import terminal
from rnowflow.cli.rehearsing import rehearsal, say_rehearsal
from rnowflow.project.load import Project, load_project
from rnowflow.runs.checkpoints import Progress
from rnowflow.training.schedule import Schedule


def check(folder: Path, overrides: list[str], *, rollouts: bool, as_json: bool) -> int:
    project = load_project(folder, overrides)
    config = project.settings.config
    if config.evals:
        from rnowflow.evaluation.periodic import load_periodic

        load_periodic(project)
    held_out = len(project.held_out or ())
    report = {
        "ok": True,
        "problems": [],
        "entries": len(project.train) + (held_out if config.data.val_split else 0),
        "held_out": held_out,
        "steps": Schedule(project.train, config).last_step(Progress()),
        "rewards": sorted(project.train.reward_names | ({config.reward.name} if config.reward.name else set())),
        "tools": sorted(project.tools.names or ()),
        "notices": project.notices,
    }
    rehearsed = rehearsal(project) if rollouts else None
    if as_json:
        terminal.say_json(report | ({"rollouts": rehearsed} if rehearsed else {}))
        return 0
    for notice in project.notices:
        terminal.note(f"note: {notice}", "yellow")
    terminal.say(
        f"No problems: {report['entries']:,} entries, {held_out:,} held out, {report['steps']:,} steps "
        f"of {config.algorithm.name} on {', '.join(model.path for model in project.models)}."
    )
    if rehearsed:
        say_rehearsal(rehearsed)
    return 0


def stats(project: Project, as_json: bool) -> int:
    from rnowflow.cli.progress import TerminalDisplay
    from rnowflow.workflows.data_stats import data_stats

    report = data_stats(project, TerminalDisplay().counting)
    if as_json:
        terminal.say_json(report)
        return 0
    for side, label in {"train": "Training", "held_out": "Held out"}.items():
        if facts := report[side]:
            sample = f"; tokens of {facts['measured']:,} of them" if facts["measured"] < facts["rows"] else ""
            terminal.say(f"{label}: {facts['rows']:,} rows of {facts['file']}{sample}")
            if facts["tokens"]:
                rows = [[f"  {name}", *(f"{n:,}" for n in one.values())] for name, one in facts["tokens"].items()]
                terminal.say_table([["  tokens", *next(iter(facts["tokens"].values()))], *rows])
            _say_lines("  Unusable or cut by the context window", facts["too_long"])
            _say_lines("  Repeats of an earlier prompt", facts["duplicates"])
            terminal.say()
    if report["held_out"]:
        _say_lines("Held-out prompts that are also trained on", report["overlap"])
    return 0


def _say_lines(label: str, found: dict[str, Any]) -> None:
    lines = ", ".join(map(str, found["lines"])) + (", ..." if found["count"] > len(found["lines"]) else "")
    terminal.say(f"{label}: {found['count']:,}" + (f" (line {lines})" if found["count"] else ""))
