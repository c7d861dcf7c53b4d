"""Listens to the engine, to know which containers were ended from outside and not by the code in them.

A container's exit status can't tell: a restart of the engine, `docker stop` and a model's `kill` all leave 137 or
143. But the engine reports each signal that it sends, and its stream of events breaks when it goes down.
"""

import threading
from contextlib import suppress

from rnowflow_plugins.sandboxes.docker.engine import ENGINE_ERRORS, Engine
from rnowflow_plugins.sandboxes.docker.reaper import LABEL


class Events:
    """One unbroken stream of the events of an owner's containers. After an outage, a new one is needed."""

    def __init__(self, engine: Engine, owner: str) -> None:
        """It blocks."""
        self.broken = False
        self._interruptions: dict[str, str | None] = {}
        wanted = {"type": "container", "label": f"{LABEL}={owner}", "event": ["kill", "pause"]}
        self._stream = engine.api.events(decode=True, filters=wanted)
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
