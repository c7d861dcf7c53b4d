"""The `sync` command."""

import typer

from rnowflow.cli.commands.options import Overrides, Run, on_cluster

app = typer.Typer()


@app.command()
def sync(run: Run, overrides: Overrides = None) -> int:
    """Send the tracker what it missed of a run."""
    from rnowflow.cli import syncing

    if remote := on_cluster(run):
        return remote.forward("sync", *overrides or ())
    return syncing.sync(run, overrides or [])
