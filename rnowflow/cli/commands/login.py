"""The `login` command."""

from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer()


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
