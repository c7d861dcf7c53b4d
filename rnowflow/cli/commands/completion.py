"""The `completion` command."""

from typing import Literal

import typer

app = typer.Typer()


@app.command()
def completion(shell: Literal["bash", "zsh", "fish"]) -> int:
    """Print a script that completes commands, flags, keys and runs in a shell."""
    from rnowflow.cli import completing

    return completing.script(shell)
