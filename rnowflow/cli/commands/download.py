"""The `download` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Option

from rnowflow.cli import terminal
from rnowflow.cli.commands.options import Json, Run, on_cluster

if TYPE_CHECKING:
    from rnowflow.remote.runs import RemoteRun

app = typer.Typer()


@app.command()
def download(
    run: Run,
    output: Annotated[Path, Option("-o", "--output", help="A new or empty folder.")] = Path("model"),
    step: Annotated[int | None, Option(help="Write this step's checkpoint. Default: the latest weights.")] = None,
    merge: Annotated[
        bool, Option("--merge", help="Write a whole model, with the adapter merged into it.")
    ] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None,
        Option(help="The dtype of a merged model. Default: float32, which is exact."),
    ] = None,
    base: Annotated[Path | None, Option(help="Where the base model is now, if it has moved.")] = None,
    as_json: Json = False,
) -> int:
    """Write a run's model, with its tokenizer, chat template and model card."""
    from rnowflow.workflows.export import export_model, vacant

    if remote := on_cluster(run):
        values = {"step": step, "dtype": dtype, "base": base}
        options = ["--merge"] * merge + [
            f"--{name}={value}" for name, value in values.items() if value is not None
        ]
        return _download_from_cluster(remote.run, vacant(output), options, as_json=as_json)
    exported = export_model(run, output, step=step, merge=merge, dtype=dtype, base=base)
    document = {"kind": "adapter" if exported.is_adapter else "model", "step": exported.step}
    _say_written(document, exported.dir, as_json=as_json)
    return 0


def _download_from_cluster(run: "RemoteRun", output: Path, options: list[str], *, as_json: bool) -> int:
    terminal.note(f"Packing the model on {run.cluster} ...")
    answer = run.download(output, options)
    if answer.err:
        terminal.note(answer.err.rstrip("\n"))
    if not answer.status:
        # A cluster with an earlier release reports no document.
        _say_written(answer.document or {"kind": "model", "step": None}, output, as_json=as_json)
    elif as_json and answer.document:
        terminal.say_json(answer.document)
    return answer.status


def _say_written(document: dict[str, Any], folder: Path, *, as_json: bool) -> None:
    from rnowflow.utils.textfiles import display_path

    if as_json:
        terminal.say_json(document | {"dir": str(folder)})
    else:
        step = "" if document["step"] is None else f" of step {document['step']}"
        terminal.say(f"Wrote the {document['kind']}{step} to {display_path(folder)}")
