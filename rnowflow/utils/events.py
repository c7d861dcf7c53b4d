"""Structured events that a command sends to its launcher: `--detach`, or the client of a cluster.

The launcher names a file descriptor in the environment, and the command writes one marked line of JSON to it for
each event. A launcher thus never has to parse messages that are written for people.
"""

import json
import os
from dataclasses import dataclass
from typing import Any, Literal

from rnowflow.utils.redaction import redact

CHANNEL_VARIABLE = "RNOWFLOW_EVENTS_FD"

_MARK = "rnowflow event: "

Kind = Literal["started", "result"]


@dataclass(frozen=True)
class Event:
    """`started` describes a run whose model has loaded, and `result` is the document that `--json` prints."""

    kind: Kind
    data: Any


# The variable is removed, because in a child of this process the number would mean another file.
_channel = int(os.environ.pop(CHANNEL_VARIABLE, None) or 0)


def send(kind: Kind, data: Any) -> bool:
    """Send an event, and return whether a launcher took it. It is redacted here, where the secrets are known."""
    if not _channel:
        return False
    try:
        with os.fdopen(_channel, "wb", closefd=False) as file:
            file.write(f"{_MARK}{json.dumps({'kind': kind, 'data': redact(data)})}\n".encode())
    except OSError:  # `--detach` hangs up once the run has started
        return False
    return True


def parse(line: str) -> Event | None:
    """Return the event on a line, or None if the line is ordinary output."""
    try:
        return Event(**json.loads(line.partition(_MARK)[2]))
    except (ValueError, TypeError):
        return None
