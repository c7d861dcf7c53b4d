"""Prepares images, and makes containers of them."""

import asyncio
import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from rnowflow.api import BoxOptions, Refused, Unavailable
from rnowflow_plugins.sandboxes.box import CommandBox, TrackingProvider, no_python
from rnowflow_plugins.sandboxes.docker import Docker, isolation
from rnowflow_plugins.sandboxes.docker.box import Blueprint, DockerBox
from rnowflow_plugins.sandboxes.docker.container import Container
from rnowflow_plugins.sandboxes.docker.contents import examine
from rnowflow_plugins.sandboxes.docker.disk import DEFAULT_MB, EngineDisk
from rnowflow_plugins.sandboxes.docker.engine import ENGINE_ERRORS, Engine, explain
from rnowflow_plugins.sandboxes.docker.events import Events
from rnowflow_plugins.sandboxes.docker.images import Images
from rnowflow_plugins.sandboxes.docker.reaper import Reaper
from rnowflow_plugins.sandboxes.streams import allow_many_files
from rnowflow_plugins.sandboxes.threads import in_background

log = logging.getLogger(__name__)


class DockerProvider(TrackingProvider):
    """Makes containers on one engine, and carries on when that has been restarted."""

    def __init__(self, settings: Docker, options: BoxOptions) -> None:
        """It blocks."""
        self._engine = engine = Engine()
        self._engine_disk = EngineDisk(DEFAULT_MB if settings.disk_mb is None else settings.disk_mb, engine.info)
        super().__init__(self._engine_disk)
        self._settings, self._options = settings, options
        network = isolation.choose_network(settings, options.network, engine.networks)
        self._host_config = isolation.host_config(engine, settings, network)
        self._images = Images(engine, options, settings)
        self._blueprints: dict[str, Blueprint] = {}
        self._with_python: set[str] = set()
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._examining: set[Container] = set()
        self._events: Events | None = None
        self._subscribing = asyncio.Lock()
        self._had_outage = False
        self._removals: set[asyncio.Task[None]] = set()

        for key in isolation.unenforced(settings, engine.info):
            log.warning("This Docker engine can't enforce sandbox.%s; sandbox.%s=0 accepts that.", key, key)
        if network == "host":
            log.warning("The sandboxes share this machine's network, and so its ports and each other's.")
        engine_id = re.sub(r"\W", "", engine.info["ID"])
        self._reaper = Reaper(engine.api, options.home / "sandboxes" / f"owners-{engine_id}")

    @classmethod
    async def start(cls, settings: Docker, options: BoxOptions) -> Self:
        allow_many_files()
        return await in_background(lambda: cls(settings, options))

    async def prepare(self, image: str, *, needs_python: bool) -> None:
        async with self._locks[image]:
            try:
                await self._subscribe()
                if image not in self._blueprints:
                    await self._add(image)
                if needs_python and image not in self._with_python:
                    await self._add_requirements(self._blueprints[image])
                    self._with_python.add(image)
            except (Unavailable, *ENGINE_ERRORS) as error:
                cause = f"the image {image!r} can't be prepared: {explain(error)}"
                raise Refused(cause, "check the Docker engine and its disk") from error

    async def wait_out_outage(self, seconds: float) -> bool:
        had_outage = self._had_outage or self._events is None or self._events.broken
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not await self._engine.answers():
                    had_outage = True
                    await asyncio.sleep(0.5)
                self._had_outage = False
                return had_outage
        return False

    async def close(self) -> None:
        if not self._closed:
            await super().close()
            for removal in self._removals:
                removal.cancel()  # the reaper takes over
            if self._events:
                self._events.close()
            await asyncio.gather(*(one.remove() for one in self._examining), return_exceptions=True)
            await asyncio.to_thread(self._reaper.close)
            self._engine.close()

    async def _add(self, name: str) -> None:
        reference = await in_background(lambda: self._images.obtain(name))
        self._ensure_open()
        self._examining.add(container := self._container())
        image = await examine(container, name, reference, self._host_config)
        self._examining.remove(container)
        self._engine_disk.locate(image.disk_blocks)
        self._blueprints[name] = Blueprint(image, self._settings, self._host_config, self._engine_disk)

    async def _add_requirements(self, blueprint: Blueprint) -> None:
        if not blueprint.image.python:
            raise no_python(blueprint.image.name)
        blueprint.image = await in_background(lambda: self._images.with_requirements(blueprint.image))

    async def _new_box(self, image: str, environment: Mapping[str, str]) -> CommandBox:
        if image not in self._blueprints:
            await self.prepare(image, needs_python=True)
        container = self._container()
        box = DockerBox(container, self._blueprints[image], environment, await self._subscribe())
        box.removed.add_done_callback(lambda _: self._remove_when_possible(container))
        return box

    async def _subscribe(self) -> Events:
        async with self._subscribing:
            if self._events is None or self._events.broken:
                self._had_outage |= self._events is not None
                self._events = await self._engine.call(lambda: Events(self._engine, self._reaper.owner))
            if self._closed:
                self._events.close()
            return self._events

    def _remove_when_possible(self, container: Container) -> None:
        """A container that was given up during an outage would otherwise stay until the run ends."""

        async def keep_trying() -> None:
            while not container.gone:
                await asyncio.sleep(1)
                with suppress(Unavailable):
                    await container.remove()

        if not (container.gone or self._closed):
            self._removals.add(removal := asyncio.create_task(keep_trying()))
            removal.add_done_callback(self._removals.discard)

    def _container(self) -> Container:
        return Container(self._engine, self._reaper.owner)
