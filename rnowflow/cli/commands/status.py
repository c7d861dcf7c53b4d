"""The `status` command."""

from typing import Annotated

import typer
from typer import Argument

from rnowflow.cli.commands.options import Json, on_cluster

app = typer.Typer()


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
