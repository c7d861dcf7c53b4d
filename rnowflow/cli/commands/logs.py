"""The `logs` command."""

from typing import Annotated

import typer
from typer import Option

from rnowflow.cli.commands.options import Run, on_cluster

app = typer.Typer()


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
