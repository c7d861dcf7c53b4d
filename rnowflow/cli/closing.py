"""What is said when a run ends."""

import os
import shlex
import shutil
import sys
import textwrap
from pathlib import Path
from typing import Any

from rnowflow.cli import terminal
from rnowflow.cli.watching import usage
from rnowflow.evaluation.results import compare
from rnowflow.project.load import Project
from rnowflow.runs.folder import RunFolder
from rnowflow.sdk import get_response
from rnowflow.textfiles import shown
from rnowflow.tracking import flatten
from rnowflow.training.session import Outcome

_HEADLINES = {
    "pass@1": ("accuracy", "greedy pass@1", ".1%"),
    "loss": ("loss", "per token", ".4f"),
    "teacher/kl": ("reverse KL to the teacher", "per token", ".4f"),
}


def resume_command(run: RunFolder) -> str:
    return f"{_program()} resume {shlex.quote(shown(run.path))}"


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
    before, after = run.load_eval(0), run.load_eval(outcome.step)
    if before and after:
        _compare(before, after)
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


def _compare(before: dict[str, Any], after: dict[str, Any]) -> None:
    for key, (name, method, style) in _HEADLINES.items():
        if key in before and key in after:
            terminal.say(
                f"Held-out {name} ({method}, {after['entries']:,} entries): "
                f"{before[key]:{style}} before, {after[key]:{style}} after"
            )
    for first in list(compare(before["per_entry"], after["per_entry"]).values())[:1]:
        if first.verdict == "noise" and first.difference:
            terminal.say("On so few entries, that difference could be chance.")
    if before["errors"] or after["errors"]:
        terminal.say(
            f"Left out, since they could not be scored: {before['errors']} before, {after['errors']} after"
        )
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
    return "rnowflow" if shutil.which("rnowflow") or not script.exists() else shlex.quote(shown(script))
