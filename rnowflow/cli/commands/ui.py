"""The `ui` command."""

from typing import Annotated

import typer
from typer import Option

from rnowflow.cli.commands.options import Folder, Overrides

app = typer.Typer()


@app.command()
def ui(
    overrides: Overrides = None,
    folder: Folder = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: the first free one from 5000.")] = None,
) -> int:
    """Open MLflow's pages, served to this machine only."""
    from rnowflow.cli import viewing

    return viewing.ui(folder, overrides or [], port)
