"""The `generate` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rnowflow.cli.commands.options import (
    ApiUrl,
    Folder,
    Json,
    Overrides,
)

app = typer.Typer()


@app.command()
def generate(
    output: Annotated[Path, Option("-o", "--output", help="The train.jsonl to write.")],
    overrides: Overrides = None,
    folder: Folder = None,
    file: Annotated[Path | None, Option("--file", help="The prompts. Default: the training rows.")] = None,
    model: Annotated[str | None, Option("-m", "--model", help="The teacher. Default: teacher.path.")] = None,
    api_url: ApiUrl = None,
    rollouts: Annotated[int, Option("-n", "--num-rollouts", min=1, help="Attempts at each prompt.")] = 1,
    threshold: Annotated[float, Option("--pass-threshold", help="What each deciding reward must reach.")] = 1.0,
    as_json: Json = False,
) -> int:
    """Have a teacher answer the prompts, and write what passes as SFT data."""
    from rnowflow.cli import generating
    from rnowflow.workflows import loading

    project = loading.load_with_model(folder, overrides or [], model, api_url, file, prompts=True)
    return generating.generate(
        project if model else generating.with_teacher(project), output, rollouts, threshold, as_json
    )
