"""The `stop` command."""

from typing import Annotated

import typer
from typer import Option

from rnowflow.cli.commands.options import Run, on_cluster

app = typer.Typer()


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
