"""Commands that put a trained model to use."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from rnowflow.cli.commands.options import Folder, Overrides, Run, on_cluster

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


@app.command()
def sync(run: Run, overrides: Overrides = None) -> int:
    """Send the tracker what it missed of a run."""
    from rnowflow.cli import syncing

    if remote := on_cluster(run):
        return remote.forward("sync", *overrides or ())
    return syncing.sync(run, overrides or [])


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
