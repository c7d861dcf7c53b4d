"""The `run` command, and its Hydra-style form, which has no command name."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from rnowflow.cli import terminal
from rnowflow.cli.commands.options import Detach, Folder, Json, Model, Overrides, assignments
from rnowflow.errors import Refused, suggest

log = logging.getLogger(__name__)

app = typer.Typer()

Cfg = Annotated[str | None, Option("-c", "--cfg", metavar="job", help="Print the config instead of training.")]
Package = Annotated[str | None, Option("-p", "--package", help="With --cfg, print this section only.")]
Resolve = Annotated[bool, Option("--resolve", help="Accepted as in Hydra; --cfg always resolves.")]
Local = Annotated[bool, Option("--local", help="Train on this machine, even when logged in to a cluster.")]


@app.command("train", hidden=True)
def hydra_style(
    context: typer.Context,
    overrides: Overrides = None,
    folder: Folder = None,
    multirun: Annotated[bool, Option("-m", "--multirun")] = False,
    detach: Detach = False,
    local: Local = False,
    cfg: Cfg = None,
    package: Package = None,
    resolve: Resolve = False,
    as_json: Json = False,
) -> int:
    if cfg or package:
        return _show_config(folder, overrides or [], cfg, package, as_json=as_json)
    return _start(context, folder, overrides or [], detach=detach, local=local, as_json=as_json, multirun=multirun)


@app.command()
def run(
    context: typer.Context,
    overrides: Overrides = None,
    folder: Folder = None,
    name: Annotated[str | None, Option("-n", "--name", help="The run's name in the tracker.")] = None,
    model: Model = None,
    epochs: Annotated[int | None, Option("-e", "--epochs")] = None,
    batch_size: Annotated[int | None, Option("-b", "--batch-size")] = None,
    learning_rate: Annotated[float | None, Option("--lr", "--learning-rate")] = None,
    detach: Detach = False,
    local: Local = False,
    cfg: Cfg = None,
    package: Package = None,
    resolve: Resolve = False,
    as_json: Json = False,
    parent: Annotated[str | None, Option(hidden=True)] = None,
) -> int:
    """Train a project, with ReinforceNow's flags."""
    from rnowflow.config.overrides import model_override

    arguments = assignments(
        {
            "trainer.num_epochs": epochs,
            "data.batch_size": batch_size,
            "trainer.learning_rate": learning_rate,
            "run.name": name or None,
        }
    )
    arguments += [model_override(model)] if model else []
    arguments += overrides or []
    if cfg or package:
        return _show_config(folder, arguments, cfg, package, as_json=as_json)
    return _start(context, folder, arguments, detach=detach, local=local, as_json=as_json, tracker_parent=parent)


def _start(
    context: typer.Context,
    named_folder: Path | None,
    overrides: list[str],
    *,
    detach: bool,
    local: bool,
    as_json: bool,
    multirun: bool = False,
    tracker_parent: str | None = None,
) -> int:
    """Train on the selected cluster, in the background, as a sweep, or in this process."""
    from rnowflow.cli import background, cluster
    from rnowflow.remote.accounts import selected_account

    if not local and (account := selected_account()):
        return cluster.submit(account, named_folder, overrides, multirun=multirun, detach=detach, as_json=as_json)
    if detach:
        return background.detach(context.obj, as_json=as_json)

    from rnowflow.config.overrides import expand_sweep
    from rnowflow.project.load import DEMO, load_project, project_or_demo

    folder = project_or_demo(named_folder)
    if named_folder is None and folder == DEMO:
        log.info("There is no project in this folder, so the bundled demo is trained.")
    jobs = expand_sweep(overrides) if multirun else [overrides]
    project = load_project(folder, jobs[0])
    if multirun or len(project.models) > 1:
        from rnowflow.cli.sweep import train_sweep

        return train_sweep(project, jobs, as_json=as_json)

    from rnowflow.cli.progress import TerminalDisplay
    from rnowflow.cli.run_summary import show_summary
    from rnowflow.workflows.training import start_run

    return show_summary(start_run(project, TerminalDisplay(), tracker_parent=tracker_parent), as_json=as_json)


def _show_config(
    folder: Path | None, overrides: list[str], cfg: str | None, package: str | None, *, as_json: bool
) -> int:
    from rnowflow.config.overrides import COMMAND_LINE
    from rnowflow.project.load import load_settings, project_or_demo
    from rnowflow.utils.redaction import redact
    from rnowflow.utils.yamlfiles import to_yaml

    if cfg not in ("job", "all"):
        cause = "only the job has a config: Hydra's own settings are not used"
        raise Refused(cause, "use --cfg job", COMMAND_LINE)
    values: Any = load_settings(project_or_demo(folder), overrides).resolved()
    for key in package.split(".") if package else ():
        if not isinstance(values, dict) or key not in values:
            siblings = values if isinstance(values, dict) else ()
            raise Refused(f"there is no section {package}", suggest(key, siblings), COMMAND_LINE)
        values = values[key]
    if as_json:
        terminal.say_json(values)
    else:
        terminal.say(to_yaml(redact(values)).removesuffix("...\n").rstrip())
    return 0
