"""`--detach`: the same command in a session of its own, watched until its run has started."""

import os
import select
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from rnowflow.cli import terminal
from rnowflow.runs.folder import RunFolder
from rnowflow.utils.home import home

_CHANNEL = "RNOWFLOW_ANNOUNCE_TO"
# Taken out of the environment, since in a child of this process the number would mean another file.
_listeners = [int(number) for number in [os.environ.pop(_CHANNEL, None)] if number]


def detach(arguments: list[str]) -> int:
    """Until the model has loaded, what the run says is shown, so that a refusal is never lost in a file."""
    (folder := home() / "detached").mkdir(parents=True, exist_ok=True)
    output, name = tempfile.mkstemp(".log", dir=folder)
    listening, announcing = os.pipe()
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "rnowflow", *(one for one in arguments if one != "--detach")],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env={**os.environ, _CHANNEL: str(announcing)},
        pass_fds=[announcing],
        start_new_session=True,
    )
    os.close(output)
    os.close(announcing)
    with os.fdopen(listening, "rb") as channel, Path(name).open(errors="replace") as said:
        try:
            while not select.select([channel], [], [], 0.1)[0]:
                _relay(said)
        except KeyboardInterrupt:
            child.terminate()
            raise
        announced = channel.read()
        status = 0 if announced else child.wait()
        _relay(said)
    if not announced:
        Path(name).unlink()
        return status if status >= 0 else 1

    path = Path(os.fsdecode(announced))
    (path / "output.log").unlink(missing_ok=True)
    (path / "output.log").symlink_to(name)
    run = RunFolder(path).record()["id"]
    terminal.say(run)
    terminal.note(f"It goes on in the background.\n  rnowflow logs -f {run}\n  rnowflow stop {run}")
    return 0


def announce(run: Path) -> None:
    """Lets go of the command that detached this one, if any did."""
    if _listeners:
        with suppress(OSError), os.fdopen(_listeners.pop(), "wb") as file:
            file.write(os.fsencode(run))


def _relay(said: TextIO) -> None:
    if text := said.read():
        terminal.note(text.removesuffix("\n"))
