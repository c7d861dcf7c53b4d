"""The `download` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from rnowflow.cli.commands.options import (
    Run,
    on_cluster,
)

app = typer.Typer()


@app.command()
def download(
    run: Run,
    output: Annotated[Path, Option("-o", "--output", help="A new or empty folder.")] = Path("model"),
    step: Annotated[int | None, Option(help="That step's checkpoint. Default: the latest weights.")] = None,
    merge: Annotated[bool, Option("--merge", help="A whole model, with the adapter merged into it.")] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None, Option(help="With --merge. Default: float32, which is exact.")
    ] = None,
    base: Annotated[Path | None, Option(help="Where the base model is now, if it has moved.")] = None,
) -> int:
    """Write a run's model, with its tokenizer, chat template and model card."""
    from rnowflow.cli import downloading

    if remote := on_cluster(run):
        options = ["--merge"] * merge + [
            f"--{name}={value}"
            for name, value in (("step", step), ("dtype", dtype), ("base", base))
            if value is not None
        ]
        return remote.download(downloading.vacant(output), options)
    return downloading.download(run, output, step, merge=merge, dtype=dtype, base=base)
