"""Commands that start, watch and stop runs."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rnowflow.cli.commands.options import Folder, Json, Model, Moved, Overrides, Run, assignments, on_cluster
from rnowflow.errors import Refused

app = typer.Typer()

Cfg = Annotated[str | None, Option("-c", "--cfg", metavar="job", help="Print the config instead of training.")]
Package = Annotated[str | None, Option("-p", "--package", help="With --cfg, print this section only.")]
Resolve = Annotated[bool, Option("--resolve", help="Accepted as in Hydra; --cfg always resolves.")]

Detach = Annotated[bool, Option("--detach", help="Return once the run has started, and let it go on.")]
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


@app.command()
def status(
    run: Annotated[str | None, Argument(metavar="[RUN]", help="Default: all.", show_default=False)] = None,
    as_json: Json = False,
) -> int:
    """List the runs, or describe one."""
    from rnowflow.cli import watching

    if run and (remote := on_cluster(run)):
        return remote.forward("status", *["--json"] * as_json)
    return watching.describe(run, as_json) if run else watching.status(as_json)


@app.command()
def logs(
    run: Run = "last",
    follow: Annotated[bool, Option("-f", "--follow", help="Go on until the run ends.")] = False,
    lines: Annotated[int | None, Option("-n", "--lines", min=0, help="Start this far from the end.")] = None,
) -> int:
    """Print a run's log."""
    from rnowflow.cli import watching

    if remote := on_cluster(run):
        return remote.logs(lines, follow=follow)
    return watching.logs(run, lines, follow=follow)


@app.command()
def stop(
    run: Run,
    save_model: Annotated[bool, Option("--save-model", help="Also write the run's model/.")] = False,
    yes: Annotated[bool, Option("-y", "--yes", help="Don't ask.")] = False,
) -> int:
    """Have a run save a checkpoint and stop."""
    from rnowflow.cli import watching

    if remote := on_cluster(run):
        return remote.stop(save_model=save_model, ask=not yes)
    return watching.stop(run, save_model=save_model, ask=not yes)


@app.command()
def resume(
    context: typer.Context, run: Run, overrides: Overrides = None, folder: Moved = None, detach: Detach = False
) -> int:
    """Go on with a run from its last checkpoint."""
    from rnowflow.cli import detaching, training

    if remote := on_cluster(run):
        if folder:
            raise Refused("a run on a cluster keeps the project that was submitted", "remove -d")
        return remote.resume(overrides or [], detach=detach)
    return detaching.detach(context.obj) if detach else training.resume(run, folder, overrides or [])


@app.command()
def ui(
    overrides: Overrides = None,
    folder: Folder = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: the first free one from 5000.")] = None,
) -> int:
    """Open MLflow's pages, served to this machine only."""
    from rnowflow.cli import viewing

    return viewing.ui(folder, overrides or [], port)
