"""The `logs` command."""

from typing import Annotated

import typer
from typer import Option

from rnowflow.cli import terminal
from rnowflow.cli.commands.options import Run, on_cluster

app = typer.Typer()


@app.command()
def logs(
    run: Run = "last",
    follow: Annotated[bool, Option("-f", "--follow", help="Keep printing until the run ends.")] = False,
    lines: Annotated[int | None, Option("-n", "--lines", min=0, help="Print only the last N lines.")] = None,
) -> int:
    """Print a run's log."""
    from rnowflow.runs.folder import RunFolder
    from rnowflow.workflows.status import has_died, read_log

    if remote := on_cluster(run):
        return remote.logs(lines, follow=follow)
    folder = RunFolder.find(run)
    for text in read_log(folder, lines, follow=follow):
        terminal.say(text)
    if has_died(folder):
        terminal.note(f"The run's process died. Continue it with: rnowflow resume {folder.record()['id']}", "red")
    return int(follow and folder.state() == "failed")
