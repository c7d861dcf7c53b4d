"""The `resume` command."""

import typer

from rnowflow.cli.commands.options import Detach, Moved, Overrides, Run, on_cluster
from rnowflow.errors import Refused

app = typer.Typer()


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
