"""The `logout` command."""

from typing import Annotated

import typer
from typer import Option

from rnowflow.cli.commands.options import Name

app = typer.Typer()


@app.command()
def logout(
    name: Name = None, everywhere: Annotated[bool, Option("--all", help="Forget them all.")] = False
) -> int:
    """Forget a cluster and its token. Default: the selected one."""
    from rnowflow.cli import accounts

    return accounts.logout(name, everywhere=everywhere)
