"""The `test` command."""

from typing import Annotated

import typer
from typer import Option

from rnowflow.cli.commands.options import ApiUrl, Context, Folder, Json, Model, Overrides, assignments

app = typer.Typer()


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
    from rnowflow.cli import testing
    from rnowflow.workflows import loading

    arguments = [*assignments({"rollout.max_context_window": context}), *(overrides or [])]
    project = loading.load_with_model(folder, arguments, model, api_url)
    if not (model or any(one.lstrip("+").startswith(("model=", "model.path=")) for one in arguments)):
        project = testing.with_small_model(project)
    return testing.try_project(project, entries or [], every, rollouts, as_json)
