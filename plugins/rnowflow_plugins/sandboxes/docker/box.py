"""A box that is a container."""

import asyncio
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rnowflow.api import Unavailable
from rnowflow_plugins.sandboxes.box import CommandBox
from rnowflow_plugins.sandboxes.docker import Docker
from rnowflow_plugins.sandboxes.docker.container import Container
from rnowflow_plugins.sandboxes.docker.contents import Image
from rnowflow_plugins.sandboxes.docker.disk import OUTSIDE_THE_LAYER, EngineDisk, folder_size
from rnowflow_plugins.sandboxes.docker.events import Events
from rnowflow_plugins.sandboxes.files import tail
from rnowflow_plugins.sandboxes.quota import FILE_BYTES
from rnowflow_plugins.sandboxes.streams import Command
from rnowflow_plugins.sandboxes.threads import in_background

log = logging.getLogger(__name__)

# `read` drops the zero bytes between a command's words.
_AWAIT_HANDOVER = """
while :; do
    for file in /proc/[0-9]*/cmdline; do
        line=; read -r line <$file
        case $line in sleepinfinity | /*bin/sleepinfinity) echo started; exit; esac
    done 2>/dev/null
    sleep 0.05 || sleep 1
    [ $((turns += 1)) -lt $0 ] || exit
done
"""


@dataclass
class Blueprint:
    """What all boxes of an image share."""

    image: Image
    settings: Docker
    host_config: dict[str, Any]
    disk: EngineDisk
    hands_over: bool | None = None
    """Whether /start.sh ends in its arguments, which shows when it is done. None until a box has shown it."""


class DockerBox(CommandBox):
    """A box that is a container."""

    def __init__(
        self, container: Container, blueprint: Blueprint, environment: Mapping[str, str], events: Events
    ) -> None:
        super().__init__(blueprint.image.name, blueprint.image.programs, blueprint.disk)
        self._container, self._blueprint, self._environment = container, blueprint, dict(environment)
        self._running = False
        self._files_made_before = blueprint.disk.files_made
        self._events = events
        self._interruption: str | None = None
        events.follow(container.name)

    @property
    def interruption(self) -> str | None:
        return self._interruption or self._events.interruption(self._container.name)

    async def abandon(self) -> None:
        if not await self._container.engine.answers():
            self._interruption = "the Docker engine stopped answering"
        self._begin_closing()

    async def start(self) -> None:
        image, host_config = self._blueprint.image, self._blueprint.host_config
        command = [*image.start, "sleep", "infinity"]
        await self._container.start(image.id, command, host_config, environment=self._environment)
        self._running = True
        if image.start:
            await self._await_start_script()

    async def _await_start_script(self) -> None:
        """Or the first tool call would race with whatever the script sets up."""
        blueprint, seconds = self._blueprint, self._blueprint.settings.start_timeout
        with suppress(Unavailable, TimeoutError):
            waiting = self._container.output_of(["sh", "-c", _AWAIT_HANDOVER, str(int(seconds * 20) + 1)])
            if await asyncio.wait_for(waiting, seconds) == "started\n":
                blueprint.hands_over = True
                return
        script = f"/start.sh of the image {blueprint.image.name!r}"
        alive = await self.alive()
        if self.interruption:
            raise Unavailable(f"a sandbox was lost while it started: {self.interruption}")
        if not alive:
            printed = tail(await self._container.log())
            raise Unavailable(f'{script} exited; it should end in `exec "$@"`. It printed:\n{printed}')
        if blueprint.hands_over:
            raise Unavailable(f"{script} took longer than sandbox.start_timeout, {seconds:g} s")
        if blueprint.hands_over is None:
            blueprint.hands_over = False
            log.warning('%s does not reach `exec "$@"`, so every box waits out sandbox.start_timeout.', script)

    async def _spawn(self, command: Sequence[str], environment: Mapping[str, str]) -> Command:
        workdir = self._blueprint.image.workdir
        return await self._container.spawn(command, environment=environment, workdir=workdir)

    async def _disk_use(self) -> int:
        if not self._running:
            return 0
        if (used := await self._layer_use()) < self._blueprint.disk.allowance:
            with suppress(Unavailable, TimeoutError):
                command = ["sh", "-c", OUTSIDE_THE_LAYER, "sh", *self._blueprint.image.volumes]
                blocks = await asyncio.wait_for(self._container.output_of(command), 5)
                used += 512 * sum(map(int, re.findall(r"\d{1,18}", blocks)))
        return used

    async def _layer_use(self) -> int:
        """A rootless engine takes seconds to say, since it compares the whole image. But its files can be read."""
        disk, container = self._blueprint.disk, self._container
        if disk.is_local and (folder := await container.layer_folder()):
            with suppress(OSError):
                return await in_background(lambda: folder_size(folder))
        used = await container.layer_size()
        # Counting files is slow with any engine, and matters only if very many have been made.
        many_files = (disk.files_made - self._files_made_before) * FILE_BYTES > disk.allowance / 4
        if many_files and used < disk.allowance:
            used += await container.changed_files() * FILE_BYTES
        return used

    async def _terminate(self) -> None:
        if self._running and (script := self._blueprint.image.terminate):
            # Through a shell, which also runs a script that has no #! line.
            terminating = self._container.output_of(["sh", "-c", " ".join(script)])
            with suppress(Unavailable, TimeoutError):
                await asyncio.wait_for(terminating, self._blueprint.settings.terminate_timeout)

    async def _remove(self) -> None:
        self._interruption = self.interruption  # the removal is a `kill` too, and no interruption
        self._events.forget(self._container.name)
        await self._container.remove()
