"""One container, from before it exists until it is gone."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from docker.errors import NotFound

from rnowflow.api import Unavailable
from rnowflow_plugins.sandboxes.docker.engine import Engine
from rnowflow_plugins.sandboxes.docker.reaper import LABEL
from rnowflow_plugins.sandboxes.streams import Command

_KEPT_BYTES = 2**16


class Container:
    def __init__(self, engine: Engine, owner: str) -> None:
        self.engine, self._owner = engine, owner
        self.name = f"rnowflow-{owner}-{uuid.uuid4().hex[:8]}"
        self._starting: asyncio.Task[None] | None = None
        self._unwanted = False
        self.gone = False

    async def start(self, image: str, command: Sequence[str], host_config: Any, **options: Any) -> None:
        def start() -> None:
            if not self._unwanted:
                self.engine.api.create_container(
                    image,
                    entrypoint=list(command),
                    name=self.name,
                    hostname="sandbox",
                    detach=True,
                    labels={LABEL: self._owner},
                    host_config=host_config,
                    healthcheck={"test": ["NONE"]},
                    use_config_proxy=False,  # or the user's proxy addresses would be in its environment
                    **options,
                )
            if not self._unwanted:
                self.engine.api.start(self.name)

        # A request can't be taken back, so `remove` waits for it.
        self._starting = asyncio.create_task(self.engine.call(start, "lifecycle"))
        await asyncio.shield(self._starting)

    async def remove(self) -> None:
        def remove() -> None:
            with suppress(NotFound):
                self.engine.api.remove_container(self.name, v=True, force=True)

        self._unwanted = True
        if self._starting:
            await asyncio.gather(self._starting, return_exceptions=True)
            await self.engine.call(remove, "lifecycle")
        self.gone = True

    async def layer_size(self) -> int:
        """The bytes of the files that it has written or changed, outside its volumes."""
        api = self.engine.api
        found = await self.engine.call(
            lambda: api.containers(all=True, size=True, filters={"name": self.name}), "measuring"
        )
        return sum(container.get("SizeRw") or 0 for container in found)

    async def layer_folder(self) -> str | None:
        """Where the engine's machine keeps those files, with the usual storage drivers."""
        details = await self.engine.call(lambda: self.engine.api.inspect_container(self.name), "measuring")
        return ((details.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir")

    async def changed_files(self) -> int:
        return len(await self.engine.call(lambda: self.engine.api.diff(self.name), "measuring") or ())

    async def spawn(self, command: Sequence[str], **options: Any) -> Command:
        api = self.engine.api
        created = await self.engine.call(lambda: api.exec_create(self.name, list(command), stdin=True, **options))
        return await self.engine.attach(created["Id"])

    async def output_of(self, command: Sequence[str]) -> str:
        """Run it to its end, and return the end of its standard output."""
        kept = b""
        with closing(await self.spawn(command)) as running:
            while data := await running.output.stdout.read(_KEPT_BYTES):
                kept = (kept + data)[-_KEPT_BYTES:]
        return kept.decode(errors="replace")

    async def log(self) -> str:
        with suppress(Unavailable):
            log = await self.engine.call(lambda: self.engine.api.logs(self.name, tail=20))
            return log.decode(errors="replace")
        return ""
