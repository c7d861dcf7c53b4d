"""Builds and caches a virtual environment for each distinct requirements.txt."""

import hashlib
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

from rnowflow.errors import Refused
from rnowflow.utils.home import home
from rnowflow.utils.indexes import uv_environment
from rnowflow.utils.processes import running
from rnowflow.utils.textfiles import display_path, read_text

log = logging.getLogger(__name__)

_INCLUDE = re.compile(r"^\s*(?:-[rc]|--requirement|--constraint)[\s=]*(\S+)", re.MULTILINE)
_LOCAL_PACKAGE = re.compile(r"^\s*(?:-e\s+)?\.", re.MULTILINE)


def project_python(folder: Path) -> str:
    """Return the interpreter for a project's code, which is this process's unless the project has requirements."""
    requirements = folder / "requirements.txt"
    text = _with_includes(requirements, set()) if requirements.is_file() else ""
    if not any(line.partition("#")[0].strip() for line in text.splitlines()):
        return sys.executable

    identity = [
        sys.version,
        sys.base_prefix,
        text.strip(),
        str(folder) if _LOCAL_PACKAGE.search(text) else "",
    ]
    environment = home() / "envs" / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    python, ready = environment / "bin" / "python", environment / "ready"
    if not ready.exists():
        from filelock import FileLock

        environment.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{environment}.lock"):
            if not ready.exists():
                log.info("Installing requirements.txt into an environment of its own; later runs reuse it.")
                shutil.rmtree(environment, ignore_errors=True)
                _uv(["venv", "--python", sys.executable, str(environment)], requirements)
                _uv(
                    ["pip", "install", "--compile-bytecode", "-p", str(python), "-r", requirements.name],
                    requirements,
                )
                ready.touch()
    return str(python)


def _with_includes(path: Path, seen: set[Path]) -> str:
    text = read_text(path, 2**20)
    seen.add(path.resolve())
    included = [(path.parent / name).resolve() for name in _INCLUDE.findall(text)]
    return "\n".join(
        [text, *(_with_includes(file, seen) for file in included if file.is_file() and file not in seen)]
    )


def _uv(arguments: list[str], requirements: Path) -> None:
    from uv import find_uv_bin

    command = [find_uv_bin(), *arguments, "--quiet", "--no-python-downloads", "--color=never"]
    environment = uv_environment()
    with running(
        command, cwd=requirements.parent, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as uv:
        output = uv.communicate()[0].strip()
    if uv.returncode:
        lines = enumerate(read_text(requirements, 2**20).splitlines(), 1)
        names = ((number, re.match(r"\s*([\w.-]+)", line)) for number, line in lines)
        line = next((number for number, name in names if name and name[1].lower() in output.lower()), None)
        raise Refused(
            f"the requirements can't be installed:\n{output}",
            "correct the name or the version",
            display_path(requirements),
            line,
        )
