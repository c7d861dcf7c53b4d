"""The `data stats` command."""

import typer

from rnowflow.cli.commands.options import Folder, Json, Model, Overrides

app = typer.Typer()


@app.command("data stats")
def stats(overrides: Overrides = None, folder: Folder = None, model: Model = None, as_json: Json = False) -> int:
    """Show the rows' token lengths, their duplicates, and what training and held-out rows share."""
    from rnowflow.cli import inspection
    from rnowflow.workflows import loading

    return inspection.stats(loading.load_with_model(folder, overrides or [], model, None), as_json)
