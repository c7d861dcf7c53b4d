"""The commands and their options. Each imports what it needs, so that the light ones answer at once."""

import typer

from rnowflow.cli.commands import before, show, plan, during, scoring, after, team, other  # isort: skip

app = typer.Typer(add_completion=False, rich_markup_mode=None)
for _module in (before, show, plan, during, scoring, after, team, other):
    app.add_typer(_module.app)
