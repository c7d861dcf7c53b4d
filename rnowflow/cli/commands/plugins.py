"""The `plugins` command."""

import typer

from rnowflow.cli.commands.options import Json

app = typer.Typer()


@app.command()
def plugins(as_json: Json = False) -> int:
    """List the installed parts, and where each comes from."""
    from rnowflow.cli import listings

    return listings.plugins(as_json)
