"""The `evals` command."""

import typer

from rnowflow.cli.commands.options import Json

app = typer.Typer()


@app.command()
def evals(as_json: Json = False) -> int:
    """List the saved evals."""
    from rnowflow.cli import listings

    return listings.evals(as_json)
