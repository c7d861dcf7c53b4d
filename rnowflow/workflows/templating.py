"""The templates of `rnowflow init`. Each is a folder of `templates/`, summed up by its README's title."""

import json
import re
from pathlib import Path

from rnowflow.errors import Refused, suggest

_FOLDER = Path(__file__).resolve().parent.with_name("templates")
_ALIASES = {"start": "rl-single"}
_FETCHES = {"gsm8k": "rnowflow data convert openai/gsm8k --subset main --eval-split test"}
_IGNORED = ".env\n__pycache__/\n/runs/\n/rollouts/\n/model/\n/report.html\n"


def templates() -> dict[str, str]:
    """Their names, each with a summary."""
    readmes = sorted(_FOLDER.glob("*/README.md"), key=lambda file: file.parent.name)
    return {file.parent.name: file.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for file in readmes}


def project_files(template: str, project_name: str) -> dict[Path, bytes]:
    template = _ALIASES.get(template, template)
    if template not in templates():
        raise Refused(f"there is no template {template!r}", suggest(template, [*templates(), *_ALIASES]))
    folder = _FOLDER / template
    found = (file for file in sorted(folder.rglob("*")) if file.is_file() and "__pycache__" not in file.parts)
    files = {file.relative_to(folder): file.read_bytes() for file in found}
    name = project_name if re.fullmatch(r"[A-Za-z][\w-]*", project_name) else json.dumps(project_name)
    files[Path("config.yml")] = f"project_name: {name}\n".encode() + files[Path("config.yml")]
    return files | {Path(".gitignore"): _IGNORED.encode()}


def first_commands(template: str) -> list[str]:
    """The commands that train a new project. They first fetch its rows, if those are on the Hub."""
    return [_FETCHES[template], "rnowflow"] if template in _FETCHES else ["rnowflow"]


def is_sample_data(file: Path) -> bool:
    """Whether it is a template's own, so that nothing is lost if it is replaced."""
    alike = (one for one in _FOLDER.glob(f"*/{file.name}") if one.stat().st_size == file.stat().st_size)
    return any(one.read_bytes() == file.read_bytes() for one in alike)
