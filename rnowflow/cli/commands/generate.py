"""The `generate` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rnowflow.cli import completion, terminal
from rnowflow.cli.commands.options import ApiUrl, Folder, Json, Overrides

app = typer.Typer()


@app.command()
def generate(
    output: Annotated[Path, Option("-o", "--output", help="The train.jsonl to write.")],
    overrides: Overrides = None,
    folder: Folder = None,
    file: Annotated[Path | None, Option("--file", help="The prompts. Default: the training rows.")] = None,
    model: Annotated[
        str | None,
        Option("-m", "--model", help="The teacher. Default: teacher.path.", autocompletion=completion.models),
    ] = None,
    api_url: ApiUrl = None,
    rollouts: Annotated[int, Option("-n", "--num-rollouts", min=1, help="Attempts at each prompt.")] = 1,
    threshold: Annotated[
        float, Option("--pass-threshold", help="The score that each deciding reward must reach.")
    ] = 1.0,
    as_json: Json = False,
) -> int:
    """Sample a teacher's answers to the prompts, and write those that pass as SFT data."""
    from rnowflow.cli.progress import TerminalDisplay
    from rnowflow.utils.textfiles import display_path
    from rnowflow.workflows import loading
    from rnowflow.workflows.generate import generate_rows, with_teacher

    project = loading.load_with_model(folder, overrides or [], model, api_url, file, prompts=True)
    teacher = project if model else with_teacher(project)
    try:
        result = generate_rows(teacher, output, rollouts, threshold, TerminalDisplay())
    except KeyboardInterrupt:
        terminal.note("Stopped. Run the same command to continue.")
        raise

    counts = asdict(result)
    if as_json:
        terminal.say_json({"output": str(output), **counts})
    else:
        dropped = ", ".join(
            f"{count:,} {reason.replace('_', ' ')}"
            for reason, count in counts.items()
            if count and reason != "kept"
        )
        terminal.say(
            f"Kept {result.kept:,} of {sum(counts.values()):,} episodes"
            + (f" in {display_path(output)}" if result.kept else ", so nothing was written")
            + (f" ({dropped})" if dropped else "")
        )
    if result.failed or result.errors:
        terminal.note("Run the same command to retry only the episodes that failed or had errors.")
    return 0 if result.kept else 1
