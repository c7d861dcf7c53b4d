"""The `init` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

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
