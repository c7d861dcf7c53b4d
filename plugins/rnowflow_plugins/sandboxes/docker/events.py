"""Follows the engine's events, to tell containers that were killed from outside from those that a model broke.

The exit status can't tell them apart: an engine restart, `docker stop` and a model's `kill` all leave 137 or 143.
But the engine reports each signal that it sends, and its event stream breaks when it goes down.
"""

import threading
from contextlib import suppress

from rnowflow_plugins.sandboxes.docker.engine import ENGINE_ERRORS, Engine
from rnowflow_plugins.sandboxes.docker.reaper import LABEL


class EventListener:
    """One subscription to the events of an owner's containers. An outage breaks it, and a new one is needed."""

    def __init__(self, engine: Engine, owner: str) -> None:
        """Subscribe to the events. This blocks."""
        self.broken = False
        self._interruptions: dict[str, str | None] = {}
        filters = {"type": "container", "label": f"{LABEL}={owner}", "event": ["kill", "pause"]}
        self._stream = engine.api.events(decode=True, filters=filters)
        threading.Thread(target=self._listen, name="rnowflow-docker-events", daemon=True).start()

    def follow(self, container: str) -> None:
        self._interruptions[container] = None

    def forget(self, container: str) -> None:
        self._interruptions.pop(container, None)

    def interruption(self, container: str) -> str | None:
        return "the Docker engine went down" if self.broken else self._interruptions.get(container)

    def close(self) -> None:
        with suppress(*ENGINE_ERRORS, AttributeError):  # the SDK looks for a socket that a broken stream lacks
            self._stream.close()

    def _listen(self) -> None:
        try:
            with suppress(*ENGINE_ERRORS, RuntimeError, ValueError):
                for event in self._stream:
                    if (container := event["Actor"]["Attributes"]["name"]) in self._interruptions:
                        self._interruptions[container] = f"the Docker engine was told to {event['Action']} it"
        finally:
            self.broken = True
