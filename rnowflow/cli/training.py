"""Starting and resuming runs, and what is said when they end."""

import asyncio
import logging
import os
import shlex
import shutil
import sys
import textwrap
from datetime import datetime
from pathlib import Path
from typing import Any

from rnowflow.cli import terminal
from rnowflow.cli.watching import usage
from rnowflow.config.layer import to_yaml
from rnowflow.config.overrides import COMMAND_LINE, assignment, expand_sweep
from rnowflow.errors import Failed, Refused, suggest
from rnowflow.evaluation.periodic import load_periodic
from rnowflow.evaluation.results import compare
from rnowflow.parts import RemoteEngine
from rnowflow.project.load import DEMO, Project, load_project, load_settings, project_or_demo
from rnowflow.redaction import is_redacted, redact
from rnowflow.runs.folder import RunFolder, ensure_vacant, is_run, new_run_id, run_folder_for
from rnowflow.runs.meter import Meter
from rnowflow.sdk import get_response
from rnowflow.textfiles import shown
from rnowflow.tracking import flatten

log = logging.getLogger(__name__)

# What `resume` may change: nothing that would alter the steps already taken.
_RESUMABLE = (
    "tracker",
    "runtime.",
    "sandbox",
    "trainer.max_steps",
    "trainer.num_epochs",
    "trainer.max_billing",
    "evals",
    "doctor.",
    "trainer.save_step",
    "trainer.eval_step",
    "trainer.activation_checkpointing",
    "trainer.checkpoint_minutes",
    "trainer.micro_batch_tokens",
    "rollout.reward_timeout",
    "rollout.rollout_timeout",
    "rollout.reward_workers",
    "rollout.tool_timeout",
    "rollout.tool_workers",
    "rollout.retries",
    "rollout.stop_if_tools_fail",
    "rollout.mcp_url",
    "rollout.max_sequences",
    "rollout.cache_gib",
    "rollout.tensor_parallel",
    "rollout.gpu_share",
    "rollout.eager",
    "teacher.tensor_parallel",
)
_HEADLINES = {
    "pass@1": ("accuracy", "greedy pass@1", ".1%"),
    "loss": ("loss", "per token", ".4f"),
    "teacher/kl": ("reverse KL to the teacher", "per token", ".4f"),
}


def show_config(folder: Path | None, overrides: list[str], cfg: str | None, package: str | None) -> int:
    if cfg not in ("job", "all"):
        raise Refused(
            "only the job has a config: Hydra's own settings are not used", "use --cfg job", COMMAND_LINE
        )
    values: Any = load_settings(project_or_demo(folder), overrides).resolved()
    for part in package.split(".") if package else ():
        if not isinstance(values, dict) or part not in values:
            siblings = values if isinstance(values, dict) else ()
            raise Refused(f"there is no section {package}", suggest(part, siblings), COMMAND_LINE)
        values = values[part]
    terminal.say(to_yaml(redact(values)).removesuffix("...\n").rstrip())
    return 0


def start(
    named_folder: Path | None, overrides: list[str], *, multirun: bool = False, parent: str | None = None
) -> int:
    folder = project_or_demo(named_folder)
    if named_folder is None and folder == DEMO:
        log.info("There is no project in this folder, so the bundled demo is trained.")
    jobs = expand_sweep(overrides) if multirun else [overrides]
    project = load_project(folder, jobs[0])
    if multirun or len(project.models) > 1:
        from rnowflow.cli.sweep import sweep

        return sweep(project, jobs)

    run_id = new_run_id(redact(project.name))
    run = RunFolder(run_folder_for(run_id, project.settings.config.run.dir, None if folder == DEMO else folder))
    ensure_vacant(run.path)
    created = datetime.now().astimezone().isoformat(timespec="seconds")
    record = {"id": run_id, "created": created, "project": str(folder), "data": project.train.fingerprint}
    return _train(project, run, record | {"started_from": project.model.path, "tracker_parent": parent})


def resume(name: str, folder: Path | None, overrides: list[str]) -> int:
    run = RunFolder.find(name)
    for override in overrides:
        if not override.lstrip("+~").startswith(_RESUMABLE):
            fix = f"start a new run from it: rnowflow run --model {shown(run.path)} {override}"
            raise Refused(f"{override.partition('=')[0]} can't change within a run", fix, COMMAND_LINE)
    record, state = run.record(), run.state()
    if state == "running":
        raise Refused("is still being trained by another process", "stop that one first", shown(run.path))
    if state == "finished" and not overrides:
        terminal.say(f"That run has finished; its model is in {shown(run.model_folder)}.")
        terminal.say("To train it further, add a larger trainer.num_epochs or trainer.max_steps.")
        return 0

    own = [assignment("run.dir", str(run.path))]
    if run.start_folder.is_dir():
        own.append(assignment("model.path", str(run.start_folder)))
    project = load_project(
        (folder or Path(record["project"])).resolve(), [*overrides, *own], stored=run.config_file
    )
    if project.train.fingerprint != record["data"]:
        fix = f"restore it, or start a new run from this one: rnowflow run --model {shown(run.path)}"
        raise Refused("has changed since the run began, so its place in the data is lost", fix, project.train.file)
    config = project.settings.config
    if Meter(config.runtime.price_per_hour, record).seconds_until(config.trainer.max_billing) <= 0:
        raise Refused(
            f"the run has spent its trainer.max_billing. {usage(record)}", "add a larger trainer.max_billing"
        )
    resolved = project.settings.resolved()
    addresses = {f"tracker.{key}": value for key, value in resolved["tracker"].items()}
    for key, value in (addresses | {"rollout.mcp_url": resolved["rollout"]["mcp_url"]}).items():
        if is_redacted(str(value)):
            raise Refused(f"{key} held a secret, which was not stored", f"add {key}=... again")
    return _train(project, run, None)


def _train(project: Project, run: RunFolder, new: dict[str, Any] | None) -> int:
    if isinstance(project.settings.engine, RemoteEngine):
        raise project.settings.engine.training_refusal()
    for notice in project.notices:
        log.warning("%s", notice)
    periodic = load_periodic(project)
    from rnowflow.cli.progress import TerminalDisplay
    from rnowflow.training.session import train

    resume_command = f"{_program()} resume {shlex.quote(shown(run.path))}"
    try:
        outcome = asyncio.run(train(project, periodic, run, TerminalDisplay(), new))
    except (Failed, OSError) as failure:
        if not is_run(run.path):
            raise
        raise Failed(f"{failure}\nWhen that is mended, go on with: {resume_command}") from failure
    record = run.record()
    if outcome.stopped_by == "budget":
        terminal.say(f"Reached trainer.max_billing, and saved after step {outcome.step}. {usage(record)}")
        terminal.say(f"Model:   {run.model_folder}\nGo on with: {resume_command} trainer.max_billing=DOLLARS")
        return 0
    if outcome.stopped_by == "guard":
        terminal.say(
            f"A guard stopped the run after step {outcome.step}. To see why: {_program()} doctor {record['id']}"
        )
        return 1
    if outcome.stopped_by:
        terminal.say(f"Stopped and saved after step {outcome.step}. Go on with: {resume_command}")
        return 128 + outcome.stopped_by

    took = terminal.duration(record["seconds"]) + (f" and ${record['cost']:,.2f}" if record["cost"] else "")
    terminal.say(f"\nFinished run {record['id']} after {outcome.step} steps, in {took}.")
    before, after = run.load_eval(0), run.load_eval(outcome.step)
    if before and after:
        _compare(before, after)
    terminal.say(f"\nModel:   {run.model_folder}")
    if warned := record.get("warned"):
        terminal.say(f"Doctor:  {_program()} doctor {record['id']}   (it warned of {', '.join(warned)})")
    if outcome.tracked:
        terminal.say(
            f"MLflow:  {how_to_view(project)}" if project.settings.config.tracker.name == "mlflow" else ""
        )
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
