"""Starting and resuming runs."""

import asyncio
import logging
import shlex
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from rnowflow.cli import terminal
from rnowflow.cli.watching import usage
from rnowflow.config.overrides import COMMAND_LINE, assignment, expand_sweep
from rnowflow.errors import Failed, Refused, suggest
from rnowflow.evaluation.periodic import load_periodic
from rnowflow.evaluation.results import has_score
from rnowflow.interfaces import RemoteEngine
from rnowflow.project.load import DEMO, Project, load_project, load_settings, project_or_demo
from rnowflow.runs.folder import RunFolder, ensure_vacant, is_run, new_run_id, run_folder_for
from rnowflow.runs.meter import UsageMeter
from rnowflow.runs.sources import ModelSource, find_base, project_of
from rnowflow.utils.redaction import is_redacted, redact
from rnowflow.utils.textfiles import display_path
from rnowflow.utils.yamlfiles import to_yaml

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
    "rollout.outage_timeout",
    "rollout=",
    "rollout.engine",
    "teacher.engine",
    "model.base",
    "teacher.path",
    "teacher.tensor_parallel",
)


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
    project = project.pinned()
    record = {
        "id": run_id,
        "created": created,
        "project": str(folder),
        "data": project.train.fingerprint,
        "split": "by_prompt",
        "started_from": project.model.path,
        "base_model": project.model.identity,
        "teacher": project.teacher and project.teacher.identity,
        "tracker_parent": parent,
    }
    return _train(project, run, record)


def resume(name: str, folder: Path | None, overrides: list[str]) -> int:
    run = RunFolder.find(name)
    for override in overrides:
        if not override.lstrip("+~").startswith(_RESUMABLE):
            raise _unchangeable(run, override)
    record, state = run.record(), run.state()
    if state == "running":
        raise Refused("is still being trained by another process", "stop that one first", display_path(run.path))
    if state == "finished" and not overrides and not _lacks_a_score(run):
        if record.get("tracker_behind"):
            from rnowflow.cli.syncing import sync

            sync(name, [])
        terminal.say(f"That run has finished; its model is in {display_path(run.model_folder)}.")
        terminal.say("To train it further, add a larger trainer.num_epochs or trainer.max_steps.")
        return 0

    project = _load_resumed(run, (folder or project_of(run)).resolve(), overrides)
    if project.train.fingerprint != record["data"]:
        fix = f"restore it, or start a new run from this one: rnowflow run --model {display_path(run.path)}"
        raise Refused("has changed since the run began, so its place in the data is lost", fix, project.train.file)
    config = project.settings.config
    if UsageMeter(config.runtime.price_per_hour, record).seconds_until(config.trainer.max_billing) <= 0:
        raise Refused(
            f"the run has spent its trainer.max_billing. {usage(record)}", "add a larger trainer.max_billing"
        )
    resolved = project.settings.resolved()
    addresses = {f"tracker.{key}": value for key, value in resolved["tracker"].items()}
    for key, value in (addresses | {"rollout.mcp_url": resolved["rollout"]["mcp_url"]}).items():
        if is_redacted(str(value)):
            raise Refused(f"{key} held a secret, which was not stored", f"add {key}=... again")
    return _train(project, run, None)


def _lacks_a_score(run: RunFolder) -> bool:
    """Whether an outage left the run without its score before or after training, which a resume measures again."""
    steps = run.evaluated_steps()
    return any((result := run.load_eval(step)) and not has_score(result) for step in {*steps[:1], *steps[-1:]})


def _unchangeable(run: RunFolder, override: str) -> Refused:
    key, _, value = override.partition("=")
    name = shlex.quote(display_path(run.path))
    if key.lstrip("+") in ("model", "model.path", "model.revision"):  # a new run on these would lack the adapter
        place = shlex.quote(f"model.base={value if key.endswith('path') else 'FOLDER'}")
        fix = f"leave it out, or if the base model has moved: rnowflow resume {name} {place}"
    else:
        fix = f"start a new run from it: rnowflow run --model {name} {shlex.quote(override)}"
    return Refused(f"{key} can't change within a run", fix, COMMAND_LINE)


def _load_resumed(run: RunFolder, folder: Path, overrides: list[str]) -> Project:
    """Load the run's project, with the base model and the teacher that it began with, wherever they are now."""
    record, near = run.record(), [folder, run.path]
    config = load_settings(folder, overrides, run.config_file).config
    fixed = [assignment("run.dir", str(run.path))]
    if run.start_folder.is_dir():
        fixed.append(assignment("model.path", str(run.start_folder)))
    elif "base_model" in record or Path(str(config.model.path)).is_absolute():
        trained = ModelSource.from_identity(record.get("base_model", {}) | {"name": config.model.path})
        base = find_base(trained, near, config.model.base)
        fixed += [assignment("model.path", base.base), "model.base=null"]
    teacher = ModelSource.from_identity(record["teacher"]) if record.get("teacher") else None
    if teacher and not Path(config.teacher.path or "", "adapter_config.json").is_file():
        given = config.teacher.path if any("teacher.path" in override for override in overrides) else None
        stored = replace(teacher, base=teacher.base if given else str(config.teacher.path))
        fixed.append(assignment("teacher.path", find_base(stored, near, given, "teacher.path=FOLDER").base))
    elif any("teacher.path" in override for override in overrides):
        raise _unchangeable(run, "teacher.path=")

    project = load_project(
        folder, [*overrides, *fixed], stored=run.config_file, split_by_row="split" not in record
    )
    if teacher and project.teacher:
        project = replace(project, teacher=replace(project.teacher, revision=teacher.revision))
    return project.pinned()


def _train(project: Project, run: RunFolder, new: dict[str, Any] | None) -> int:
    if isinstance(project.settings.engine, RemoteEngine):
        raise project.settings.engine.training_refusal()
    for notice in project.notices:
        log.warning("%s", notice)
    periodic = load_periodic(project)
    from rnowflow.cli.closing import resume_command, say_outcome
    from rnowflow.cli.progress import TerminalDisplay
    from rnowflow.training.session import train

    try:
        outcome = asyncio.run(train(project, periodic, run, TerminalDisplay(), new))
    except (Failed, OSError) as failure:
        if not is_run(run.path):
            raise
        raise Failed(f"{failure}\nWhen that is mended, go on with: {resume_command(run)}") from failure
    return say_outcome(project, run, outcome)
