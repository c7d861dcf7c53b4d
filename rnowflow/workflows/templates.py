"""The templates of `rnowflow init`. Each is a folder of `templates/`, and its README's title is its summary."""

import filecmp
import json
import re
from pathlib import Path

from rnowflow.errors import Refused, suggest

_FOLDER = Path(__file__).resolve().parent.with_name("templates")
_ALIASES = {"start": "rl-single"}
_DOWNLOAD_COMMANDS = {"gsm8k": "rnowflow data convert openai/gsm8k --subset main --eval-split test"}
_GITIGNORE = ".env\n__pycache__/\n/runs/\n/rollouts/\n/model/\n/report.html\n"


def templates() -> dict[str, str]:
    """Return each template's summary, by name."""
    readmes = sorted(_FOLDER.glob("*/README.md"), key=lambda file: file.parent.name)
    return {file.parent.name: file.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for file in readmes}


def project_files(template: str, project_name: str) -> dict[Path, bytes]:
    """Return the contents of a new project's files, by relative path."""
    template = _ALIASES.get(template, template)
    if template not in templates():
        raise Refused(f"there is no template {template!r}", suggest(template, [*templates(), *_ALIASES]))
    folder = _FOLDER / template
    paths = (file for file in sorted(folder.rglob("*")) if file.is_file() and "__pycache__" not in file.parts)
    files = {file.relative_to(folder): file.read_bytes() for file in paths}
    name = project_name if re.fullmatch(r"[A-Za-z][\w-]*", project_name) else json.dumps(project_name)
    files[Path("config.yml")] = f"project_name: {name}\n".encode() + files[Path("config.yml")]
    return files | {Path(".gitignore"): _GITIGNORE.encode()}


def first_commands(template: str) -> list[str]:
    """Return the commands that train a new project, after downloading its rows if those are on the Hub."""
    return [_DOWNLOAD_COMMANDS[template], "rnowflow"] if template in _DOWNLOAD_COMMANDS else ["rnowflow"]


def is_sample_data(file: Path) -> bool:
    """Return whether `file` is an unedited copy of a template's file, so that replacing it loses nothing."""
    return any(filecmp.cmp(sample, file, shallow=False) for sample in _FOLDER.glob(f"*/{file.name}"))
