"""The `login` command."""

import os
import sys
from getpass import getpass
from typing import Annotated

import typer
from typer import Argument, Option

from rnowflow.cli import terminal

app = typer.Typer()


@app.command()
def login(
    address: Annotated[
        str | None,
        Argument(metavar="ADDRESS", help="Ray's dashboard, such as http://HOST:8265.", show_default=False),
    ] = None,
    token: Annotated[str | None, Option(help="The cluster's token. Default: RAY_AUTH_TOKEN, or a prompt.")] = None,
    mlflow_uri: Annotated[str | None, Option(help="The MLflow server that tracks the cluster's runs.")] = None,
    name: Annotated[str | None, Option(help="A name for the cluster. Default: its host and port.")] = None,
    python: Annotated[str, Option(help="The head node's interpreter that has rnowflow.")] = "python",
) -> int:
    """Check and save a Ray cluster, and send runs to it from now on."""
    from rnowflow.remote.login import EXAMPLE_ADDRESS, host_of, log_in

    address = address or terminal.ask(f"The cluster's Ray Jobs address, such as {EXAMPLE_ADDRESS}: ")
    host_of(address)  # refuse a bad address before asking for its token
    token = token or os.environ.get("RAY_AUTH_TOKEN") or (getpass("Its token: ") if sys.stdin.isatty() else "")
    cluster = log_in(address, token, mlflow_uri=mlflow_uri, name=name, python=python)
    terminal.say(
        f"Logged in to {cluster.name} (Ray {cluster.ray_version}). Runs now go there, unless you add --local."
    )
    return 0
