"""The `download` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from rnowflow.cli import terminal
from rnowflow.cli.commands.options import Json, Run, on_cluster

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
    as_json: Json = False,
) -> int:
    """Write a run's model, with its tokenizer, chat template and model card."""
    from rnowflow.utils.textfiles import display_path
    from rnowflow.workflows.export import export_model, vacant

    if remote := on_cluster(run):
        options = ["--merge"] * merge + [
            f"--{name}={value}"
            for name, value in (("step", step), ("dtype", dtype), ("base", base))
            if value is not None
        ]
        return remote.download(vacant(output), options + ["--json"] * as_json)
    exported = export_model(run, output, step=step, merge=merge, dtype=dtype, base=base)
    kind = "adapter" if exported.is_adapter else "model"
    if as_json:
        terminal.say_json({"kind": kind, "step": exported.step, "dir": str(exported.dir)})
    else:
        terminal.say(f"Wrote the {kind} of step {exported.step} to {display_path(exported.dir)}")
    return 0
