"""What is said when a run ends."""

import os
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

from rnowflow.cli import terminal
from rnowflow.cli.watching import noted, usage
from rnowflow.evaluation.history import load_score
from rnowflow.evaluation.provenance import unlike
from rnowflow.evaluation.results import Result, caveat, compare, has_score
from rnowflow.project.load import Project
from rnowflow.runs.folder import RunFolder
from rnowflow.runs.tracking import flatten
from rnowflow.sdk import get_response
from rnowflow.training.session import Outcome
from rnowflow.utils.textfiles import display_path

_HEADLINES = {
    "pass@1": ("accuracy", "greedy pass@1", ".1%"),
    "loss": ("loss", "per token", ".4f"),
    "teacher/kl": ("reverse KL to the teacher", "per token", ".4f"),
}


def resume_command(run: RunFolder) -> str:
    return f"{_program()} resume {shlex.quote(display_path(run.path))}"


def say_outcome(project: Project, run: RunFolder, outcome: Outcome) -> int:
    """Returns the exit status."""
    record = run.record()
    if outcome.stopped_by == "budget":
        terminal.say(f"Reached trainer.max_billing, and saved after step {outcome.step}. {usage(record)}")
        terminal.say(f"Model:   {run.model_folder}\nGo on with: {resume_command(run)} trainer.max_billing=DOLLARS")
        return 0
    if outcome.stopped_by == "guard":
        terminal.say(
            f"A guard stopped the run after step {outcome.step}. To see why: {_program()} doctor {record['id']}"
        )
        return 1
    if outcome.stopped_by:
        terminal.say(f"Stopped and saved after step {outcome.step}. Go on with: {resume_command(run)}")
        return 128 + outcome.stopped_by

    took = terminal.duration(record["seconds"]) + (f" and ${record['cost']:,.2f}" if record["cost"] else "")
    terminal.say(f"\nFinished run {record['id']} after {outcome.step} steps, in {took}.")
    _say_scores(run, outcome.step)
    terminal.say(f"\nModel:   {run.model_folder}")
    if warned := record.get("warned"):
        terminal.say(f"Doctor:  {_program()} doctor {record['id']}   (it warned of {', '.join(warned)})")
    if outcome.tracked and project.settings.config.tracker.name == "mlflow":
        terminal.say(f"MLflow:  {how_to_view(project)}")
    return 0


def how_to_view(project: Project) -> str:
    uri = flatten(project.settings.resolved()).get("tracker.uri") or os.environ.get("MLFLOW_TRACKING_URI", "")
    if uri.startswith(("http:", "https:", "databricks")):
        return f"open {uri}"
    return f"{_program()} ui" + (f" {shlex.quote(f'tracker.uri={uri}')}" if uri else "")


def _say_scores(run: RunFolder, step: int) -> None:
    before, after = load_score(run, 0), load_score(run, step)
    scored = {
        when: result for when, result in (("before", before), ("after", after)) if result and has_score(result)
    }
    reasons = unlike(scored["before"], scored["after"]) if len(scored) == 2 else []
    if reasons:
        del scored["before"]
    counts = "; ".join(f"{when}: {count}" for when, result in scored.items() if (count := caveat(result)))
    for key, (name, method, style) in _HEADLINES.items():
        if values := ", ".join(
            f"{result[key]:{style}} {when}" for when, result in scored.items() if key in result
        ):
            entries = next(reversed(scored.values()))["entries"]
            terminal.say(f"Held-out {name} ({method}, {entries:,} entries): {noted(values, counts)}")
    if len(scored) == 2:
        _compare(*scored.values())
    if reasons:
        terminal.say(f"The score before training can't be set beside that, since {'; '.join(reasons)}.")
    for when, result in (("before", before), ("after", after)):
        if result and not has_score(result):
            terminal.say(
                f"Held-out, {when} training: {caveat(result)}. To measure it again: {resume_command(run)}"
            )
    if after and after.get("failed"):
        terminal.say(f"To read the failed episodes: {_program()} episodes {run.record()['id']}")


def _compare(before: Result, after: Result) -> None:
    for first in list(compare(before["per_entry"], after["per_entry"]).values())[:1]:
        if first.verdict == "noise" and first.difference:
            terminal.say("On so few entries, that difference could be chance.")
    for old, new in zip(before["samples"][:1], after["samples"][:1], strict=False):
        if old["entry"] == new["entry"]:
            terminal.say(f"\n  Prompt:  {_excerpt(new['prompt'])}")
            terminal.say(f"  Before:  {_excerpt(get_response(old['messages']))}")
            terminal.say(f"  After:   {_excerpt(get_response(new['messages']))}")


def _excerpt(text: str) -> str:
    text = " ".join(text.split())
    return textwrap.fill(text[:300] + ("..." if len(text) > 300 else ""), 100, subsequent_indent=" " * 11)


def _program() -> str:
    """A command that works in the user's shell, whether or not this environment is on its PATH."""
    script = Path(sys.executable).with_name("rnowflow")
    return "rnowflow" if shutil.which("rnowflow") or not script.exists() else shlex.quote(display_path(script))
