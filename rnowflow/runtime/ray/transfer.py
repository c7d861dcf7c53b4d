"""Copies folders to the nodes that don't share the driver's disk, and back."""

import asyncio
import itertools
import json
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from rnowflow.config.validate import Settings
from rnowflow.project.project import Project
from rnowflow.project.transfer import belongs_to_project, picklable, relocated
from rnowflow.runs.sources import ModelSource
from rnowflow.runtime.ray import files
from rnowflow.runtime.ray.actor_manager import Actor
from rnowflow.runtime.spec import ModelSpec
from rnowflow.utils.tasks import gather

_Wanted = Callable[[Path], bool]


class FileTransfer:
    """Gives each actor the models, the project and the checkpoints that it needs, copied once for each node."""

    def __init__(self, project: Project, spec: ModelSpec) -> None:
        self._project, self._spec = picklable(project), spec
        self._sent: dict[tuple[str, Path], asyncio.Task[Path]] = {}
        self._folder_ids = itertools.count()

    async def spec_for(self, actor: Actor, *, on_gpus: bool) -> ModelSpec:
        """Return the models with the paths of the actor's node, and the settings with its threads and device."""
        spec, teacher = self._spec, self._spec.teacher
        if teacher and actor.slot.role == "teacher":
            teacher = await self._model_for(actor, teacher)
        policy = await self._model_for(actor, spec.policy)
        return replace(spec, settings=self._settings_for(actor, on_gpus=on_gpus), policy=policy, teacher=teacher)

    async def project_for(self, actor: Actor) -> Project:
        """Return the project as a rollout worker sees it, with the paths of its node."""
        spec = await self.spec_for(actor, on_gpus=False)
        project = replace(self._project, settings=spec.settings, models=[spec.policy])
        return relocated(project, await self._copy_for(actor, project.folder, belongs_to_project))

    def _settings_for(self, actor: Actor, *, on_gpus: bool) -> Settings:
        device = "cuda" if on_gpus else "cpu"
        return self._spec.settings.updated("runtime", threads=actor.slot.threads, device=device)

    @asynccontextmanager
    async def distribute(self, actors: Sequence[Actor], folder: Path) -> AsyncIterator[list[Path]]:
        """Yield the path at which each actor can read `folder` until the block ends."""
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
    async def collect(self, actors: Sequence[Actor], folder: Path) -> AsyncIterator[list[Path]]:
        """Yield the path to which each actor is to write. When the block ends, `folder` holds all their files."""
        nodes = {actor.info.node: actor for actor in actors}
        shared = await gather(self._shares_folder(actor, folder) for actor in nodes.values())
        remote = {
            node: self._new_folder(actor)
            for (node, actor), is_shared in zip(nodes.items(), shared, strict=True)
            if not is_shared
        }
        try:
            for node, remote_path in remote.items():
                await nodes[node].wait(nodes[node].handle.write.remote(remote_path, [], []), "make a folder")
            yield [remote.get(actor.info.node, folder) for actor in actors]
            await gather(_fetch(nodes[node], remote_path, folder) for node, remote_path in remote.items())
        finally:
            for node, remote_path in remote.items():
                nodes[node].handle.run.remote(shutil.rmtree, remote_path, True)
        _set_adapter_base(folder, self._spec.policy.base)

    async def _model_for(self, actor: Actor, source: ModelSource) -> ModelSource:
        base = source.base
        if Path(base).is_dir():  # or else it is on the Hub, and the node fetches it itself
            base = str(await self._copy_for(actor, Path(base)))
        adapter = source.adapter and await self._copy_for(actor, source.adapter, base=(source.base, base))
        return replace(source, base=base, adapter=adapter)

    async def _copy_for(
        self, actor: Actor, folder: Path, wanted: _Wanted = lambda _: True, base: tuple[str, str] = ("", "")
    ) -> Path:
        """Return the folder's path on the actor's node, copying it there if needed.

        For an adapter, `base` holds its base model's path on the driver and on that node.
        """
        key = actor.info.node, folder

        async def send() -> Path:
            if base[0] == base[1] and await self._shares_folder(actor, folder):
                return folder
            remote_path = self._new_folder(actor)
            for chunk in await asyncio.to_thread(files.chunks, folder, wanted):
                contents = await asyncio.to_thread(files.read, folder, chunk)
                await actor.wait(actor.handle.write.remote(remote_path, chunk, contents), f"receive {folder}")
            if base[0] != base[1]:
                await actor.wait(
                    actor.handle.run.remote(_set_adapter_base, remote_path, base[1]), f"receive {folder}"
                )
            return remote_path

        earlier = self._sent.get(key)
        if earlier is None or (earlier.done() and (earlier.cancelled() or earlier.exception())):
            self._sent[key] = asyncio.create_task(send())
        return await asyncio.shield(self._sent[key])

    async def _shares_folder(self, actor: Actor, folder: Path) -> bool:
        identity = await actor.wait(actor.handle.run.remote(files.identity, folder), f"look for {folder}")
        return identity is not None and bool(identity == files.identity(folder))

    def _new_folder(self, actor: Actor) -> Path:
        return actor.info.scratch / str(next(self._folder_ids))


async def _fetch(actor: Actor, remote_path: Path, folder: Path) -> None:
    for chunk in await actor.wait(actor.handle.run.remote(files.chunks, remote_path), "list its files"):
        contents = await actor.wait(actor.handle.run.remote(files.read, remote_path, chunk), "send its files")
        files.write(folder, chunk, contents)


def _set_adapter_base(folder: Path, base: str) -> None:
    if (file := folder / "adapter_config.json").is_file():
        config = json.loads(file.read_bytes())
        if config["base_model_name_or_path"] != base:
            file.write_text(json.dumps(config | {"base_model_name_or_path": base}, indent=2))
