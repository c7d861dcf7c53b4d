"""Brings folders to the nodes that can't see them, and back from there."""

import asyncio
import itertools
import json
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from rnowflow.project.load import Project
from rnowflow.project.travel import belongs_to_project, moved, packed
from rnowflow.runs.sources import ModelSource
from rnowflow.runtime.ray import files
from rnowflow.runtime.ray.actor_manager import Actor
from rnowflow.utils.tasks import gather

_Wanted = Callable[[Path], bool]


class Shipping:
    def __init__(self, project: Project) -> None:
        self._project = packed(project)
        self._sent: dict[tuple[str, Path], asyncio.Task[Path]] = {}
        self._numbers = itertools.count()

    async def project_for(self, actor: Actor, *, on_gpus: bool) -> Project:
        """As that actor must see it: with its node's paths, and its own share of the machine."""
        project, seat = self._project, actor.seat
        teacher = project.teacher and seat.role == "teacher" and await self._model_for(actor, project.teacher)
        project = replace(
            project, models=[await self._model_for(actor, project.model)], teacher=teacher or project.teacher
        )
        if seat.role == "rollouts":
            project = moved(project, await self._copy_for(actor, project.folder, belongs_to_project))
        config = project.settings.config
        runtime = config.runtime.model_copy(
            update={"threads": seat.threads, "device": "cuda" if on_gpus else "cpu"}
        )
        return replace(
            project, settings=replace(project.settings, config=config.model_copy(update={"runtime": runtime}))
        )

    @asynccontextmanager
    async def lent(self, actors: Sequence[Actor], folder: Path) -> AsyncIterator[list[Path]]:
        """Where each actor finds the folder, for as long as the block lasts."""
        paths = await gather(self._copy_for(actor, folder) for actor in actors)
        try:
            yield paths
        finally:
            for key in [key for key in self._sent if key[1] == folder]:
                del self._sent[key]
            for actor, path in zip(actors, paths, strict=True):
                if path != folder:
                    actor.handle.run.remote(shutil.rmtree, path, True)

    @asynccontextmanager
    async def filled(self, actors: Sequence[Actor], folder: Path) -> AsyncIterator[list[Path]]:
        """Where each actor is to write its files, which `folder` will hold when the block ends."""
        nodes = {actor.whereabouts.node: actor for actor in actors}
        seen = await gather(self._sees(actor, folder) for actor in nodes.values())
        remote = {
            node: self._new_folder(actor)
            for (node, actor), sees in zip(nodes.items(), seen, strict=True)
            if not sees
        }
        try:
            for node, there in remote.items():
                await nodes[node].wait(nodes[node].handle.write.remote(there, [], []), "make a folder")
            yield [remote.get(actor.whereabouts.node, folder) for actor in actors]
            await gather(_fetch(nodes[node], there, folder) for node, there in remote.items())
        finally:
            for node, there in remote.items():
                nodes[node].handle.run.remote(shutil.rmtree, there, True)
        _name_base(folder, self._project.model.base)

    async def _model_for(self, actor: Actor, source: ModelSource) -> ModelSource:
        base = source.base
        if Path(base).is_dir():  # or else it is on the Hub, and the node fetches it itself
            base = str(await self._copy_for(actor, Path(base)))
        adapter = source.adapter and await self._copy_for(actor, source.adapter, base=(source.base, base))
        return replace(source, base=base, adapter=adapter)

    async def _copy_for(
        self, actor: Actor, folder: Path, wanted: _Wanted = lambda _: True, base: tuple[str, str] = ("", "")
    ) -> Path:
        """One copy a node. An adapter's `base` is its model's name here, and the name that the copy must have."""
        key = actor.whereabouts.node, folder

        async def send() -> Path:
            if base[0] == base[1] and await self._sees(actor, folder):
                return folder
            there = self._new_folder(actor)
            for parcel in await asyncio.to_thread(files.parcels, folder, wanted):
                contents = await asyncio.to_thread(files.read, folder, parcel)
                await actor.wait(actor.handle.write.remote(there, parcel, contents), f"receive {folder}")
            if base[0] != base[1]:
                await actor.wait(actor.handle.run.remote(_name_base, there, base[1]), f"receive {folder}")
            return there

        earlier = self._sent.get(key)
        if earlier is None or (earlier.done() and (earlier.cancelled() or earlier.exception())):
            self._sent[key] = asyncio.create_task(send())
        return await asyncio.shield(self._sent[key])

    async def _sees(self, actor: Actor, folder: Path) -> bool:
        there = await actor.wait(actor.handle.run.remote(files.identity, folder), f"look for {folder}")
        return there is not None and bool(there == files.identity(folder))

    def _new_folder(self, actor: Actor) -> Path:
        return actor.whereabouts.scratch / str(next(self._numbers))


async def _fetch(actor: Actor, there: Path, folder: Path) -> None:
    for parcel in await actor.wait(actor.handle.run.remote(files.parcels, there), "list its files"):
        contents = await actor.wait(actor.handle.run.remote(files.read, there, parcel), "send its files")
        files.write(folder, parcel, contents)


def _name_base(folder: Path, base: str) -> None:
    if (file := folder / "adapter_config.json").is_file():
        config = json.loads(file.read_bytes())
        if config["base_model_name_or_path"] != base:
            file.write_text(json.dumps(config | {"base_model_name_or_path": base}, indent=2))
