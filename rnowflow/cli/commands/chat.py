"""The `chat` command."""

from typing import Annotated

import typer
from typer import Argument, Option

from rnowflow.cli.commands.options import Folder, Overrides

app = typer.Typer()


@app.command()
def chat(
    model: Annotated[str, Argument(metavar="RUN", help="A run; or a preset, a Hub id or a model's folder.")],
    overrides: Overrides = None,
    folder: Folder = None,
    entry: Annotated[
        int, Option("-e", "--entry", min=0, help="The row that lends its system message, tools and sandbox.")
    ] = 0,
    system: Annotated[str | None, Option(help="Another system message.")] = None,
    temperature: Annotated[float, Option("-t", "--temperature", min=0, help="0 is greedy.")] = 0.2,
) -> int:
    """Talk to a trained model, with its project's tools."""
    from rnowflow.cli import chatting

    return chatting.chat(model, folder, overrides or [], entry, system, temperature)
