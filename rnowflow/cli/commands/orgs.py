"""The `orgs` command."""

import typer

from rnowflow.cli.commands.options import Json, Name

app = typer.Typer()


@app.command()
def orgs(name: Name = None, as_json: Json = False) -> int:
    """List the saved clusters, or select one."""
    from rnowflow.cli import accounts

    return accounts.orgs(name, as_json)
