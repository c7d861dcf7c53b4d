"""The `completion` command."""

from typing import Literal

import typer

from rnowflow.cli import terminal
from rnowflow.cli.completion import SCRIPTS

app = typer.Typer()


@app.command()
def completion(shell: Literal["bash", "zsh", "fish"]) -> int:
    """Print a script that completes commands, flags, keys and runs in a shell."""
    terminal.say(SCRIPTS[shell].strip())
    return 0
