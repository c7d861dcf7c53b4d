"""The `plugins` command."""

from dataclasses import asdict

import typer

from rnowflow.cli import terminal
from rnowflow.cli.commands.options import Json

app = typer.Typer()


@app.command()
def plugins(as_json: Json = False) -> int:
    """List the installed algorithms, engines and other parts, with their packages."""
    from rnowflow.workflows.listings import list_parts

    return terminal.say_rows([asdict(part) for part in list_parts()], as_json, "No plugins are installed.")
