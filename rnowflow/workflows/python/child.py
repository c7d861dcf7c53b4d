"""The child process of a Python API call. Its stdin is a socket, on which it gets a workflow and answers."""

import gc
import logging
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple, NoReturn

from rnowflow.config.overrides import COMMAND_LINE
from rnowflow.errors import Failed, Refused
from rnowflow.utils.logs import handled_by
from rnowflow.utils.redaction import redact
from rnowflow.workflows.progress import TextDisplay
from rnowflow.workflows.python.arguments import OVERRIDES
from rnowflow.workflows.run import Stopped


class Message(NamedTuple):
    """What the child tells its parent. Only the child knows the project's secrets, so it redacts every text."""

    kind: Literal["line", "log", "step", "result", "error", "closed"]
    value: Any = None


Send = Callable[[Message], None]


def main() -> NoReturn:
    gc.set_threshold(50_000)  # imports make millions of lasting objects, which the default would rescan often
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    connection, lock = Connection(os.dup(0)), threading.Lock()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # keeps this process's children away from the socket

    def send(message: Message) -> None:
        with lock:
            connection.send(message)

    try:
        with handled_by(_LogForwarder(send)):
            send(_run(connection.recv(), _ForwardingDisplay(send)))
    except KeyboardInterrupt:
        os._exit(128 + signal.SIGINT)  # the compute thread may be deep in a download or a backward pass
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()
    sys.exit(0)


def _run(workflow: Callable[[TextDisplay], object], display: TextDisplay) -> Message:
    try:
        return Message("result", workflow(display))
    except Refused as refusal:
        return Message("error", _redacted(refusal))
    except Stopped as stopped:
        return Message("error", stopped)
    except (Failed, OSError) as failure:
        return Message("error", Failed(redact(str(failure))))
    except Exception:
        return Message("error", Failed(redact(f"rnowflow met an unexpected error.\n{traceback.format_exc()}")))


def _redacted(refusal: Refused) -> Refused:
    problems = [
        replace(
            problem,
            cause=redact(problem.cause),
            fix=redact(problem.fix),
            file=OVERRIDES if problem.file == COMMAND_LINE else redact(problem.file),
        )
        for problem in refusal.problems.found
    ]
    return Refused.of(replace(refusal.problems, found=problems))


class _ForwardingDisplay(TextDisplay):
    def __init__(self, send: Send) -> None:
        super().__init__(lambda line: send(Message("line", redact(line))))
        self._send = send

    def step(self, metrics: Mapping[str, float], last_step: int) -> None:
        super().step(metrics, last_step)
        self._send(
            Message("step", {key: value if math.isfinite(value) else None for key, value in metrics.items()})
        )


class _LogForwarder(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__(logging.INFO)
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Message("log", (record.name, record.levelno, redact(record.getMessage()))))
