"""Writes a new project from a template, and the skill for coding assistants."""

import logging
from collections.abc import Mapping
from pathlib import Path

from rnowflow.errors import Refused
from rnowflow.runs.sources import CONFIG_NAMES
from rnowflow.utils.textfiles import display_path
from rnowflow.workflows.templates import project_files

log = logging.getLogger(__name__)

DEFAULT_TEMPLATE = "start"

_OPTIONAL_FILES = ("README.md", ".gitignore")  # where these exist, the user's are kept without a refusal


def find_config(folder: Path) -> Path | None:
    """Return the config file that makes `folder` a project, if it has one."""
    return next((folder / name for name in CONFIG_NAMES if (folder / name).exists()), None)


def refuse_existing_project(folder: Path) -> None:
    if config := find_config(folder):
        raise Refused(
            "the folder already holds a project, and its files are never replaced",
            "name a new folder: rnowflow init DIR",
            display_path(config),
        )


def init_project(
    folder: Path, template: str | None, name: str | None, extra_files: Mapping[Path, bytes]
) -> list[Path]:
    """Write a template, if one is named, and `extra_files`. Return the template's files, relative to `folder`.

    No file is ever replaced: if one is in the way, nothing is written.
    """
    template_files = {}
    if template:
        refuse_existing_project(folder)
        template_files = project_files(template, name or folder.resolve().name)
    files = {**template_files, **extra_files}

    existing = [path for path in files if (folder / path).exists() or (folder / path).is_symlink()]
    if clashes := [path for path in existing if str(path) not in _OPTIONAL_FILES]:
        raise Refused(
            f"these files already exist, and are never replaced: {', '.join(map(str, clashes[:5]))}",
            "remove what you don't need, or name a new folder: rnowflow init DIR",
            display_path(folder),
        )
    for path in existing:
        log.warning("Your %s is kept, so the template's is not written.", path)
        del files[path]
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with (folder / path).open("xb") as file:
            file.write(content)
    return [path for path in template_files if path in files]
