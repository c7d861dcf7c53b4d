"""`init`."""

import shlex
import sys
from pathlib import Path

from rnowflow.cli import terminal
from rnowflow.errors import Refused
from rnowflow.runs.sources import CONFIG_NAMES
from rnowflow.utils.textfiles import display_path
from rnowflow.workflows.skill import skill_files
from rnowflow.workflows.templating import first_commands, project_files, templates

_DEFAULT = "start"
_COURTESIES = ("README.md", ".gitignore")


def list_templates() -> int:
    terminal.say_table([[name, summary] for name, summary in templates().items()])
    return 0


def init(folder: Path, template: str | None, name: str | None, skills: Path | None, yes: bool) -> int:
    """All is written or nothing is, and no file is ever replaced."""
    configs = [folder / one for one in CONFIG_NAMES if (folder / one).exists()]
    only_skill = bool(skills and configs and not template and not name)
    if configs and not only_skill:
        raise Refused(
            "is a project's already, and is never replaced",
            "name a new folder: rnowflow init DIR",
            display_path(configs[0]),
        )
    files: dict[Path, bytes] = {}
    if not only_skill:
        template = template or (_DEFAULT if yes else _ask())
        files = project_files(template, name or folder.resolve().name)
    if skills:
        from rnowflow.cli.app import all_commands, summaries

        files |= {skills / path: content for path, content in skill_files(summaries(all_commands())).items()}

    taken = [path for path in files if (folder / path).exists() or (folder / path).is_symlink()]
    if clashes := [path for path in taken if str(path) not in _COURTESIES]:
        fix = "remove what you don't need, or name a new folder: rnowflow init DIR"
        raise Refused(
            f"these exist already, and are never replaced: {', '.join(map(str, clashes[:5]))}",
            fix,
            display_path(folder),
        )
    for path in taken:
        terminal.note(f"note: your {path} is kept, so the template's is not written.", "yellow")
        del files[path]
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with (folder / path).open("xb") as file:
            file.write(content)

    if skills:
        terminal.say(f"Wrote the skill to {display_path(folder / skills / 'rnowflow')}")
    if template:
        own = dict.fromkeys(path.parts[0] for path in files if not (skills and path.is_relative_to(skills)))
        terminal.say(
            f"Wrote the template {template}: {', '.join(own)}\n\nREADME.md says what to change. To try it:"
        )
        moves = [f"cd {shlex.quote(str(folder))}"] if folder.resolve() != Path.cwd() else []
        terminal.say("\n".join(f"  {command}" for command in [*moves, *first_commands(template)]))
    return 0


def _ask() -> str:
    if sys.stdin.isatty() and sys.stdout.isatty():
        list_templates()
        return terminal.ask(f"\nWhich template? [{_DEFAULT}] ") or _DEFAULT
    return _DEFAULT
