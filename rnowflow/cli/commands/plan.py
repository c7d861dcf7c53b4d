"""The `plan` command."""

from typing import Annotated

import typer
from typer import Option

from rnowflow.cli.commands.options import Folder, Json, Overrides

app = typer.Typer()


@app.command()
def plan(
    overrides: Overrides = None,
    folder: Folder = None,
    gpus: Annotated[
        list[str] | None,
        Option("--gpus", help="Their number and the GB of each, such as 8x80. Default: this machine's."),
    ] = None,
    host_gib: Annotated[float | None, Option("--host-gib", min=1, help="Each node's RAM. Default: 320.")] = None,
    presets: Annotated[bool, Option("--presets", help="Compare every preset on each --gpus.")] = False,
    as_json: Json = False,
) -> int:
    """Show how a run would use some GPUs, or what it needs. It takes no GPU and no weights."""
    from rnowflow.cli import planning

    show = planning.compare_presets if presets else planning.show_plan
    return show(folder, overrides or [], gpus or [], host_gib, as_json=as_json)
