"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer()


@app.command()
def report(
    runs: Annotated[
        list[str] | None, Argument(metavar="[RUN]...", help="Default: last.", show_default=False)
    ] = None,
    output: Annotated[Path, Option("-o", "--output")] = Path("report.html"),
) -> int:
    """Write one HTML page of curves, findings, times and episodes."""
    from rnowflow.cli import doctoring

    return doctoring.report(runs or ["last"], output)
