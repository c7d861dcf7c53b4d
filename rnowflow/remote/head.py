"""What a submitted job runs on the cluster's head node: python -m rnowflow.remote.head ACTION ARGUMENT..."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from secrets import token_hex
from typing import Any

from rnowflow.remote.jobs import ANSWER_MARK
from rnowflow.runs.folder import GIVEN_ID
from rnowflow.utils.home import home

_COMMAND = [sys.executable, "-P", "-m", "rnowflow"]


def train(run: str, *arguments: str) -> None:
    """Ray removes a job's folder when it ends, so the project is copied to where its run can stay."""
    (submitted := home() / "submitted").mkdir(parents=True, exist_ok=True, mode=0o700)
    project = shutil.copytree(Path.cwd(), submitted / run / Path(arguments[0]).name)
    os.chdir(project)
    os.environ[GIVEN_ID] = run
    become(*arguments[1:])


def become(*arguments: str) -> None:
    os.execv(sys.executable, [*_COMMAND, *arguments])


def ask(*arguments: str) -> dict[str, Any]:
    """A job's log mixes its two streams, and `--json` needs them apart."""
    done = subprocess.run([*_COMMAND, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return {"status": done.returncode, "out": done.stdout, "err": done.stderr}


def pack(*arguments: str) -> dict[str, Any]:
    """`download`, into an archive beside this job's log."""
    home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home()) as scratch:
        answer = ask("download", *arguments, "-o", scratch)
        if answer["status"]:
            return answer
        with tarfile.open(archive := _log_folder() / f"rnowflow-{token_hex(8)}.tar", "w") as tar:
            tar.add(scratch, ".")
    with archive.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return answer | {"out": answer["out"].rpartition(" to ")[0], "file": archive.name, "sha256": digest}


def discard(name: str) -> dict[str, Any]:
    (_log_folder() / Path(name).name).unlink(missing_ok=True)
    return {}


def _log_folder() -> Path:
    return Path("/proc/self/fd/1").resolve().parent


if __name__ == "__main__":
    actions: dict[str, Any] = {one.__name__: one for one in (train, become, ask, pack, discard)}
    print(ANSWER_MARK + json.dumps(actions[sys.argv[1]](*sys.argv[2:])))
