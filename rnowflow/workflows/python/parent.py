"""Runs a workflow in a child process, and relays its progress, logs and result to the caller.

Training takes over a process: it handles signals, seeds the global random generators, sets environment variables
and torch's threads, runs an event loop, and holds GPU memory until it exits. In a child, none of that reaches a
notebook or a server, and telemetry is off even if the caller has already imported a library with it on.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any, TypeVar

from rnowflow.errors import Failed
from rnowflow.utils import privacy
from rnowflow.utils.processes import running
from rnowflow.workflows.progress import TextDisplay
from rnowflow.workflows.python import child
from rnowflow.workflows.python.child import Message

T = TypeVar("T")
StepCallback = Callable[[dict[str, Any]], object]

# The child takes the caller's import path first, so that it finds the same rnowflow and the same plugins.
_BOOTSTRAP = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {child.__name__} import main; main()"
_STDERR = 2
_EXIT_SECONDS = 30


def run_in_child(
    workflow: Callable[[TextDisplay], T], *, progress: bool | None, on_step: StepCallback | None = None
) -> T:
    """Call `workflow`, which must be picklable, in a child process, and return or raise what it does.

    If the caller is interrupted, or `on_step` raises, the child is stopped as by Ctrl-C, so a run saves a
    checkpoint before the exception goes on. A second interrupt kills the child at once.
    """
    connection, child_end = Pipe()
    command = [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(list(map(str, sys.path)))]
    environment = os.environ | privacy.ENVIRONMENT
    with (
        connection,
        child_end,
        running(command, stdin=child_end.fileno(), stdout=_STDERR, env=environment) as process,
    ):
        child_end.close()
        relay = _Relay(connection, workflow, _someone_is_watching() if progress is None else progress)
        try:
            outcome = relay.until_outcome(on_step)
        except BaseException as interruption:
            process.send_signal(signal.SIGINT)
            outcome = relay.until_outcome(None)
            if outcome.kind == "error":
                interruption.add_note(str(outcome.value))
            raise
        if outcome.kind == "error":
            raise outcome.value
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)

    if outcome.kind == "closed":
        raise Failed(_describe_death(process.returncode))
    result: T = outcome.value
    return result


class _Relay:
    """Passes on a child's messages. A thread reads them, so that an interrupt can't cut one in half."""

    def __init__(self, connection: Connection, workflow: object, show_progress: bool) -> None:
        self._messages: SimpleQueue[Message] = SimpleQueue()
        self._show_progress = show_progress
        threading.Thread(target=self._read, args=(connection, workflow), daemon=True).start()

    def until_outcome(self, on_step: StepCallback | None) -> Message:
        while True:
            match message := self._messages.get():
                case Message("step", metrics):
                    if on_step:
                        on_step(metrics)
                case Message("line", text):
                    self._show(text)
                case Message("log", (logger, level, text)):
                    if level < logging.WARNING and self._show_progress:
                        self._show(text)
                    else:
                        logging.getLogger(logger).log(level, "%s", text)
                case _:
                    return message

    def _show(self, text: str) -> None:
        if self._show_progress:
            print(text, file=sys.stderr, flush=True)

    def _read(self, connection: Connection, workflow: object) -> None:
        try:
            with suppress(EOFError, OSError):
                connection.send(workflow)
                while True:
                    self._messages.put(message := connection.recv())
                    if message.kind in ("result", "error"):
                        break
        finally:
            self._messages.put(Message("closed"))


def _someone_is_watching() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _describe_death(status: int) -> str:
    ending = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    cause = " The usual cause is that the machine ran out of memory." if status == -signal.SIGKILL else ""
    return f"rnowflow's process {ending}.{cause} A run that had started can be resumed from its last checkpoint."
