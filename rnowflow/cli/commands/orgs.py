"""The `orgs` command."""

import typer

from rnowflow.cli import terminal
from rnowflow.cli.commands.options import Json, Name

app = typer.Typer()


@app.command()
def orgs(name: Name = None, as_json: Json = False) -> int:
    """List the saved clusters, or select one."""
    from rnowflow.remote.accounts import Accounts
    from rnowflow.remote.login import select_cluster

    if name:
        select_cluster(name)
    accounts, rows = Accounts.load(), []
    for account in accounts.saved.values():
        is_selected = account.name == accounts.selected
        row = {"name": account.name, "address": account.address, "mlflow": account.mlflow_uri}
        rows.append(row | {"selected": is_selected if as_json else "*" * is_selected})
    return terminal.say_rows(rows, as_json, "No saved clusters. Add one with: rnowflow login ADDRESS")
