"""Runs a command in a session of its own, so that its run outlives the terminal."""

import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from rnowflow.runs.folder import RunFolder
from rnowflow.utils import events
from rnowflow.utils.home import home

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class DetachedRun:
    """A run that is training in the background. For a sweep, it is the first job to start."""

    id: str
    summary: dict[str, Any]
    """The keys of `run --detach --json`."""


@dataclass(frozen=True)
class EarlyExit:
    """A detached command that ended without starting a run, for example because it refused its input."""

    status: int
    document: Any
    """What the command would have printed for `--json`, or None."""


def start_detached(arguments: Sequence[str], on_output: Callable[[str], None]) -> DetachedRun | EarlyExit:
    """Start `rnowflow ARGUMENTS`, and wait until its model has loaded or it has ended.

    Its output until then is passed to `on_output`, so that a refusal is never lost in a file.
    """
    (folder := home() / "detached").mkdir(parents=True, exist_ok=True)
    log_descriptor, log_name = tempfile.mkstemp(".log", dir=folder)
    read_end, write_end = os.pipe()
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "rnowflow", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=log_descriptor,
        stderr=log_descriptor,
        env={**os.environ, events.CHANNEL_VARIABLE: str(write_end)},
        pass_fds=[write_end],
        start_new_session=True,
    )
    os.close(log_descriptor)
    os.close(write_end)
    with os.fdopen(read_end) as channel, Path(log_name).open(errors="replace") as log:
        try:
            while not select.select([channel], [], [], _POLL_SECONDS)[0]:
                _relay(log, on_output)
        except KeyboardInterrupt:
            child.terminate()
            raise
        event = events.parse(channel.readline())
        if event is None or event.kind != "started":
            status = child.wait()
            _relay(log, on_output)
            Path(log_name).unlink()
            return EarlyExit(status if status >= 0 else 1, event and event.data)
        _relay(log, on_output)

    (link := Path(event.data["dir"], "output.log")).unlink(missing_ok=True)
    link.symlink_to(log_name)
    return DetachedRun(event.data["id"], event.data)


def announce(run: Path, **details: Any) -> None:
    """Tell this command's launcher, if it has one, that the run in the folder `run` has started."""
    events.send("started", {"id": RunFolder(run).record()["id"], "state": "running", "dir": str(run), **details})


def _relay(log: TextIO, on_output: Callable[[str], None]) -> None:
    if text := log.read():
        on_output(text.removesuffix("\n"))
