"""The `data convert` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from rnowflow.cli.commands.options import (
    Json,
)

app = typer.Typer()


@app.command("data convert")
def convert(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A CSV, Excel, Parquet, JSON, JSONL or text file, or a Hub data set.")
    ],
    output: Annotated[Path, Option("-o", "--output", help="The folder to write to. Default: this one.")] = Path(),
    purpose: Annotated[
        Literal["rl", "sft", "distill", "midtrain"] | None,
        Option("--for", help="Default: the dataset_type of the project there, or else sft."),
    ] = None,
    prompt: Annotated[
        list[str] | None, Option(help="The column of the prompts, conversations or texts. Repeat it to join some.")
    ] = None,
    answer: Annotated[str | None, Option(help="The column of the answers.")] = None,
    choices: Annotated[
        list[str] | None, Option(help="The column that lists a question's choices, or repeated, one for each.")
    ] = None,
    answer_type: Annotated[
        Literal["text", "letter", "index0", "index1"] | None,
        Option(help="How an answer names a choice, where the data leaves a doubt."),
    ] = None,
    reasoning: Annotated[str | None, Option(help="The column of the reasoning that SFT teaches.")] = None,
    keep_if: Annotated[str | None, Option(help="Leave out the rows where this column is false or 0.")] = None,
    ignore: Annotated[list[str] | None, Option(help="A column to keep out of the prompts and replies.")] = None,
    image_folder: Annotated[
        Path | None, Option(help="Where the images' paths start. Default: the source's folder.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message for rows that have none.")] = None,
    rewards: Annotated[
        list[str] | None,
        Option("--reward", help="Default: those of rewards.py there, or else exact_match or math."),
    ] = None,
    held_out: Annotated[
        float | None, Option(min=0, help="A share or a count for eval.jsonl. Default: a tenth, up to 500.")
    ] = None,
    limit: Annotated[int | None, Option("--max-rows", min=1, help="Read only this many.")] = None,
    subset: Annotated[str | None, Option(help="A Hub data set's configuration.")] = None,
    split: Annotated[str | None, Option(help="A Hub data set's split. Default: train.")] = None,
    eval_split: Annotated[str | None, Option(help="A Hub data set's split to hold out whole.")] = None,
    sheet: Annotated[str | None, Option(help="A workbook's sheet.")] = None,
    encoding: Annotated[str | None, Option(help="A text file's, if it is not Unicode or Windows-1252.")] = None,
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="Name and leave out the rows that can't be used.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace train.jsonl and eval.jsonl.")] = False,
    as_json: Json = False,
) -> int:
    """Turn a table or a data set into train.jsonl and eval.jsonl."""
    from rnowflow.cli import converting
    from rnowflow.data.columns import Columns
    from rnowflow.data.sources import Source

    return converting.convert(
        Source(source, subset, split, encoding, limit, sheet),
        Columns(prompt or (), answer, choices or (), reasoning, keep_if, ignore or (), answer_type),
        converting.target_in(output, purpose, system, rewards, image_folder),
        held_out,
        eval_split=eval_split,
        skip_bad=skip_bad,
        force=force,
        as_json=as_json,
    )
