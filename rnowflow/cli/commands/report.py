"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rnowflow.cli import completion, terminal

app = typer.Typer()


@app.command()
def report(
    runs: Annotated[
        list[str] | None,
        Argument(metavar="RUN", help="Default: last.", show_default=False, autocompletion=completion.runs),
    ] = None,
    output: Annotated[Path, Option("-o", "--output")] = Path("report.html"),
) -> int:
    """Write one HTML page of curves, findings, times and episodes."""
    from rnowflow.utils.textfiles import display_path
    from rnowflow.workflows.diagnosis import write_report

    write_report(runs or ["last"], output)
    terminal.say(f"Wrote {display_path(output.resolve())}")
    return 0
