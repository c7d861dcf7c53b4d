"""The commands and their options. Each imports what it needs, so that the light ones answer at once."""

import typer

from rnowflow.cli.commands import before, during, scoring, after, team, other  # isort: skip

app = typer.Typer(add_completion=False, rich_markup_mode=None)
for _some in (before, during, scoring, after, team, other):
    app.add_typer(_some.app)
