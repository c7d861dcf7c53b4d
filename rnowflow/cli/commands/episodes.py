"""The `episodes` command."""

from typing import Annotated

import typer
from typer import Argument, Option

from rnowflow.cli.commands.options import STORED_SCORE, Json

app = typer.Typer()


@app.command()
def episodes(
    name: Annotated[str, Argument(metavar="EVAL", help=STORED_SCORE)],
    periodic: Annotated[str, Option("--eval", metavar="NAME", help="One of the RUN's periodic evals.")] = "",
    only: Annotated[list[str] | None, Option(help="failed, lost, wrong or passed. It may be repeated.")] = None,
    most: Annotated[
        int | None, Option("-n", min=0, help="How many. 0 is all. Default: 10, or all with --json.")
    ] = None,
    whole: Annotated[bool, Option("--full", help="Don't shorten long messages.")] = False,
    as_json: Json = False,
) -> int:
    """Show an eval's episodes, failures first."""
    from rnowflow.cli.episodes import show_episodes

    return show_episodes(name, periodic, only or [], most, whole=whole, as_json=as_json)
