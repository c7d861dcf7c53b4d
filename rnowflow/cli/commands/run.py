"""The `run` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rnowflow.cli.commands.options import (
    Detach,
    Folder,
    Model,
    Overrides,
    assignments,
)

app = typer.Typer()

Cfg = Annotated[str | None, Option("-c", "--cfg", metavar="job", help="Print the config instead of training.")]
Package = Annotated[str | None, Option("-p", "--package", help="With --cfg, print this section only.")]
Resolve = Annotated[bool, Option("--resolve", help="Accepted as in Hydra; --cfg always resolves.")]
Local = Annotated[bool, Option("--local", help="Train from this machine, though logged in to a cluster.")]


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
) -> int:
    from rnowflow.cli import training

    if cfg or package:
        return training.show_config(folder, overrides or [], cfg, package)
    return _start(context, folder, overrides or [], detach=detach, local=local, multirun=multirun)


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
    parent: Annotated[str | None, Option(hidden=True)] = None,
) -> int:
    """Train a project, with ReinforceNow's flags."""
    from rnowflow.cli import training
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
        return training.show_config(folder, arguments, cfg, package)
    return _start(context, folder, arguments, detach=detach, local=local, parent=parent)


def _start(
    context: typer.Context,
    folder: Path | None,
    overrides: list[str],
    *,
    detach: bool,
    local: bool,
    multirun: bool = False,
    parent: str | None = None,
) -> int:
    from rnowflow.cli import detaching, remotely, training
    from rnowflow.remote.accounts import selected_account

    if not local and (account := selected_account()):
        return remotely.submit(account, folder, overrides, multirun=multirun, detach=detach)
    if detach:
        return detaching.detach(context.obj)
    return training.start(folder, overrides, multirun=multirun, parent=parent)
