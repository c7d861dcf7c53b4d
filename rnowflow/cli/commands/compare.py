"""The `compare` command."""

from typing import Annotated

import typer
from typer import Argument

from rnowflow.cli.commands.options import STORED_SCORE, Json

app = typer.Typer()

_Side = Annotated[str, Argument(help=STORED_SCORE)]


@app.command()
def compare(a: _Side, b: _Side, as_json: Json = False) -> int:
    """Say whether B is better than A, entry by entry, or whether the difference is noise."""
    from rnowflow.cli import comparing

    return comparing.compare_results(a, b, as_json)
