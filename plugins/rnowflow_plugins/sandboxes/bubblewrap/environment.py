"""Builds and caches the virtual environment of bubblewrap boxes, which holds only the project's requirements."""

import hashlib
import shutil
import sys
import venv
from pathlib import Path

from filelock import FileLock

from rnowflow_plugins.sandboxes import requirements
from rnowflow_plugins.sandboxes.files import FileSelection


def ensure_environment(home: Path, files: FileSelection | None) -> Path:
    """Return the environment's folder, creating it if it isn't cached. This blocks."""
    identity = repr((sys.version, sys.base_prefix, files and files.digest()))
    folder = home.resolve() / "sandboxes" / f"python-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            venv.create(folder, symlinks=True)
            if files:
                target = ["--python", str(folder / "bin/python"), "--compile-bytecode"]
                requirements.install(files, target, "the sandbox's Python")
            (folder / "ready").touch()
    return folder
