"""The `check` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rnowflow.cli.commands.options import (
    Folder,
    Json,
    Overrides,
)

app = typer.Typer()


@app.command()
def check(
    overrides: Overrides = None,
    folder: Folder = None,
    rollouts: Annotated[bool, Option("--rollouts", help="Also load it, and rehearse a step.")] = False,
    as_json: Json = False,
) -> int:
    """Report every problem of a project, without loading a model."""
    from rnowflow.cli import inspection

    return inspection.check((folder or Path()).resolve(), overrides or [], rollouts=rollouts, as_json=as_json)
