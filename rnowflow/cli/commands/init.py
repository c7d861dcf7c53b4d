"""The `init` command."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rnowflow.cli import completion, terminal
from rnowflow.workflows.templates import first_commands, templates

app = typer.Typer()


@app.command()
def init(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="The folder to write to. Default: this one.", show_default=False)
    ] = Path(),
    template: Annotated[
        str | None,
        Option(
            "-t", "--template", help="One of those in --list. Default: start.", autocompletion=completion.templates
        ),
    ] = None,
    name: Annotated[str | None, Option("-n", "--name", help="The project's name. Default: the folder's.")] = None,
    yes: Annotated[bool, Option("-y", "--yes", help="Don't ask which template to use.")] = False,
    listing: Annotated[bool, Option("--list", help="List the templates.")] = False,
    skills: Annotated[bool, Option("--skills", help="Add a skill for coding assistants.")] = False,
    skills_dir: Annotated[
        Path | None, Option(help="The folder for the skill. Default: .agents/skills in the project.")
    ] = None,
) -> int:
    """Start a project from a template."""
    from rnowflow.cli.app import all_commands, summaries
    from rnowflow.utils.textfiles import display_path
    from rnowflow.workflows.init import DEFAULT_TEMPLATE, find_config, init_project, refuse_existing_project
    from rnowflow.workflows.skill import skill_files

    if listing:
        _say_templates()
        return 0
    skills_dir = skills_dir or (Path(".agents/skills") if skills else None)
    adds_only_skill = skills_dir and find_config(folder) and not template and not name
    if not adds_only_skill:
        refuse_existing_project(folder)  # before the user is asked
        template = template or (DEFAULT_TEMPLATE if yes else _ask_for_template(DEFAULT_TEMPLATE))
    skill = skill_files(skills_dir, summaries(all_commands())) if skills_dir else {}

    written = init_project(folder, template, name, skill)
    if skills_dir:
        terminal.say(f"Wrote the skill to {display_path(folder / skills_dir / 'rnowflow')}")
    if template:
        top_level = ", ".join(dict.fromkeys(path.parts[0] for path in written))
        terminal.say(f"Wrote the template {template}: {top_level}\n\nREADME.md says what to change. To try it:")
        change_folder = [f"cd {shlex.quote(str(folder))}"] if folder.resolve() != Path.cwd() else []
        terminal.say("\n".join(f"  {command}" for command in [*change_folder, *first_commands(template)]))
    return 0


def _say_templates() -> None:
    terminal.say_table([[name, summary] for name, summary in templates().items()])


def _ask_for_template(default: str) -> str:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return default
    _say_templates()
    return terminal.ask(f"\nWhich template? [{default}] ") or default
