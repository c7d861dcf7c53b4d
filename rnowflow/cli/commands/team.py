"""Commands about a team's cluster."""

from typing import Annotated

import typer
from typer import Argument, Option

from rnowflow.cli.commands.options import Json

app = typer.Typer()

Name = Annotated[str | None, Argument(metavar="[NAME]", help="A saved cluster.", show_default=False)]


@app.command()
def login(
    address: Annotated[
        str | None, Argument(metavar="ADDRESS", help="Such as http://HOST:8265.", show_default=False)
    ] = None,
    token: Annotated[str | None, Option(help="Default: RAY_AUTH_TOKEN, or you are asked.")] = None,
    mlflow_uri: Annotated[str | None, Option(help="Where the cluster's runs are tracked.")] = None,
    name: Annotated[str | None, Option(help="What to call it. Default: its host and port.")] = None,
    python: Annotated[str, Option(help="The interpreter there that has rnowflow.")] = "python",
) -> int:
    """Check and save a Ray cluster, to which runs then go."""
    from rnowflow.cli import accounts

    return accounts.login(address, token, mlflow_uri, name, python)


@app.command()
def logout(
    name: Name = None, everywhere: Annotated[bool, Option("--all", help="Forget them all.")] = False
) -> int:
    """Forget a cluster and its token. Default: the selected one."""
    from rnowflow.cli import accounts

    return accounts.logout(name, everywhere=everywhere)


@app.command()
def orgs(name: Name = None, as_json: Json = False) -> int:
    """List the saved clusters, or select one."""
    from rnowflow.cli import accounts

    return accounts.orgs(name, as_json)
