"""Commands that prepare a project."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from rnowflow.cli.commands.options import ApiUrl, Context, Folder, Json, Model, Overrides, assignments

app = typer.Typer()


@app.command()
def init(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Default: this folder.", show_default=False)] = Path(),
    template: Annotated[str | None, Option("-t", "--template", help="Default: start.")] = None,
    name: Annotated[str | None, Option("-n", "--name", help="The project's name. Default: the folder's.")] = None,
    yes: Annotated[bool, Option("-y", "--yes", help="Don't ask which template.")] = False,
    listing: Annotated[bool, Option("--list", help="List the templates.")] = False,
    skills: Annotated[bool, Option("--skills", help="Add a skill for coding assistants.")] = False,
    skills_dir: Annotated[
        Path | None, Option(help="Where it goes. Default: .agents/skills in the project.")
    ] = None,
) -> int:
    """Start a project from a template."""
    from rnowflow.cli import initializing

    if listing:
        return initializing.list_templates()
    return initializing.init(
        folder, template, name, skills_dir or (Path(".agents/skills") if skills else None), yes
    )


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


@app.command("data stats")
def stats(overrides: Overrides = None, folder: Folder = None, model: Model = None, as_json: Json = False) -> int:
    """Show the rows' token lengths, their duplicates, and what training and held-out rows share."""
    from rnowflow.cli import inspection, trying

    return inspection.stats(trying.load_with_model(folder, overrides or [], model, None), as_json)


@app.command()
def check(
    overrides: Overrides = None,
    folder: Folder = None,
    rollouts: Annotated[bool, Option("--rollouts", help="Also load it, and rehearse a step.")] = False,
    as_json: Json = False,
) -> int:
    """Report every problem of a project, without loading a model."""
    from rnowflow.cli import inspection

    return inspection.check((folder or Path()).resolve(), overrides or [], rollouts=rollouts, as_json=as_json)


@app.command("test")
def play(
    overrides: Overrides = None,
    folder: Folder = None,
    rollouts: Annotated[
        int, Option("-n", "--num-rollouts", min=1, help="In all, or for each entry that is chosen.")
    ] = 1,
    entries: Annotated[list[str] | None, Option("-e", "--entry", help="Such as 0,3,7; counted from 0.")] = None,
    every: Annotated[bool, Option("--all", help="Every entry.")] = False,
    model: Model = None,
    api_url: ApiUrl = None,
    context: Context = None,
    as_json: Json = False,
) -> int:
    """Play a few episodes, and show their turns, tool calls and rewards."""
    from rnowflow.cli import testing, trying

    arguments = [*assignments({"rollout.max_context_window": context}), *(overrides or [])]
    project = trying.load_with_model(folder, arguments, model, api_url)
    if not (model or any(one.lstrip("+").startswith(("model=", "model.path=")) for one in arguments)):
        project = testing.with_small_model(project)
    return testing.try_project(project, entries or [], every, rollouts, as_json)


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
    from rnowflow.cli import generating, trying

    project = trying.load_with_model(folder, overrides or [], model, api_url, file, prompts=True)
    return generating.generate(
        project if model else generating.with_teacher(project), output, rollouts, threshold, as_json
    )
