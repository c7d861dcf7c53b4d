"""Collects a project's requirements.txt with the files that it refers to, and installs it with uv."""

import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from uv import find_uv_bin

from rnowflow.api import BoxOptions, Refused, uv_environment
from rnowflow_plugins.sandboxes.files import FileSelection, read_text, tail

log = logging.getLogger(__name__)

FILE = "requirements.txt"

_INCLUDE = re.compile(r"^\s*(?:-[rc]|--requirement|--constraint)[\s=]*(?!\S*://)([^\s=]\S*)", re.MULTILINE)
_LOCAL = re.compile(r"^\s*(?:(?:-f|--find-links)[\s=]*)?(\.[^\s\[;]*|[\w./-]+\.whl)", re.MULTILINE)
_EDITABLE = re.compile(r"^\s*(?:-e|--editable)[\s=]*", re.MULTILINE)


def requirement_files(options: BoxOptions) -> FileSelection | None:
    """Return requirements.txt and the files that it refers to, or None if there is nothing to install."""
    files = FileSelection(options.project, options.private)
    if not (files.folder / FILE).is_file():
        return None
    _add_with_includes(files, files.folder / FILE)
    lines = files.generated[FILE].splitlines()
    return files if any(line.partition(b"#")[0].strip() for line in lines) else None


def _add_with_includes(files: FileSelection, path: Path) -> None:
    def within_project(target: Path) -> Path:
        target = Path(os.path.normpath(target))
        if not target.is_relative_to(files.folder):
            cause = f"the file refers to {target}, which is outside the project and can't be copied into a sandbox"
            raise Refused(cause, f"move {target.name} into the project", str(path.relative_to(files.folder)))
        return target

    name = path.relative_to(files.folder).as_posix()
    if name in files.generated or not path.is_file():
        return
    text = _EDITABLE.sub("", read_text(path))  # editable installs would need the sources to stay
    files.generated[name] = text.encode()
    for included in _INCLUDE.findall(text):
        _add_with_includes(files, within_project(path.parent / included))
    for local in _LOCAL.findall(text):
        files.add(str(within_project(files.folder / local).relative_to(files.folder)))


def install(files: FileSelection, target: Sequence[str], description: str) -> None:
    """Install the requirements, blocking until uv exits.

    `target` holds the uv options that choose the destination, and `description` names that in messages.
    """
    log.info("Installing requirements.txt for %s; later runs reuse it.", description)
    command = [find_uv_bin(), "pip", "install", "-r", FILE, "--quiet", "--no-python-downloads", "--color=never"]
    with tempfile.TemporaryDirectory() as staging:
        files.copy_to(Path(staging))
        environment = uv_environment() | {"UV_PYTHON": sys.executable}
        uv = subprocess.run([*command, *target], cwd=staging, env=environment, capture_output=True, text=True)
    if uv.returncode:
        fix = "correct the package's name or version; if it must be compiled, install it in the Dockerfile"
        raise Refused(f"the requirements can't be installed for {description}:\n{tail(uv.stderr)}", fix, FILE)
