"""The `evals` command."""

import typer

from rnowflow.cli import terminal
from rnowflow.cli.commands.options import Json

app = typer.Typer()


@app.command()
def evals(as_json: Json = False) -> int:
    """List the saved evals."""
    from rnowflow.workflows.listings import list_evals

    rows = []
    for saved in list_evals():
        score = saved.score
        if not as_json:
            score = {"measure": score["measure"], "value": score["value"], "episodes": score["note"] or None}
        rows.append({"id": saved.id, "entries": saved.entries, **score, "model": saved.model})
    return terminal.say_rows(rows, as_json, "No evals yet.")
