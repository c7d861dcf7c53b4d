"""A project's sandboxes: which box an entry needs, and a trial of each image before any episode runs."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path

from rnowflow.config.addresses import sandbox_port
from rnowflow.errors import Refused, Unavailable
from rnowflow.interfaces import BoxOptions, BoxProvider
from rnowflow.project.access import granted_secrets
from rnowflow.project.functions import Functions
from rnowflow.project.load import Project
from rnowflow.sandboxing.instance import PROJECT_ROOT, Instance
from rnowflow.sandboxing.pool import BoxPool, Lease, Recipe
from rnowflow.types import Entry, ToolSchema
from rnowflow.usercode.client import UserCodeError
from rnowflow.utils.home import home

log = logging.getLogger(__name__)

_TRIED_IMAGES = 8
"""A data set may have an image for each row. Further ones are prepared when their turn comes."""


@asynccontextmanager
async def start_sandboxes(project: Project) -> AsyncIterator["SandboxManager | None"]:
    if not (trials := _trials(project)):
        yield None
        return
    config = project.settings.config
    options = BoxOptions(
        project=project.folder, home=home(), network=bool(config.sandbox.network), private=_private(project)
    )
    provider = await project.settings.sandbox.start(options)
    boxes = SandboxManager(project, provider)
    try:
        for entry, file in trials:
            try:
                await boxes.try_out_patiently(entry)
            except Unavailable as fault:
                fix = "check that the image starts and keeps running, and that its servers come up"
                raise Refused(
                    f"a sandbox of {entry.docker} doesn't work: {fault}", fix, file, entry.line
                ) from fault
        yield boxes
    finally:
        try:
            await boxes.pool.close()
        finally:
            await provider.close()


def _private(project: Project) -> tuple[Path, ...]:
    """What would give the answers away: the data, and the modules that only the rewards use."""
    modules = (source for name, source in project.rewards.sources.items() if name not in project.tools.sources)
    return *(rows.path for rows in project.data), *(source.path for source in modules)


def _trials(project: Project) -> list[tuple[Entry, str]]:
    """With their files, the first entries to use each of the first images, and each sandboxed function."""
    trials: dict[object, tuple[Entry, str]] = {}
    for rows in project.data:
        for index in (*islice(rows.image_rows.values(), _TRIED_IMAGES), *rows.sandbox_user_rows.values()):
            entry = rows.row(index)
            key = entry.docker, _uses(project.tools, entry.tools), _uses(project.rewards, entry.rewards)
            trials.setdefault(key, (entry, rows.file))
    return list(trials.values())


class SandboxManager:
    def __init__(self, project: Project, provider: BoxProvider) -> None:
        config = project.settings.config
        self._project, self._provider = project, provider
        self._secrets = granted_secrets(config, project.secrets)
        self._addresses = tuple(one for one in config.rollout.mcp_addresses if sandbox_port(one))
        self._prepared: dict[tuple[str, bool], asyncio.Task[None]] = {}
        self._server_tools: dict[str, dict[str, dict[str, ToolSchema]]] = {}
        self._asking_servers: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.pool = BoxPool(self._start, config.sandbox.warm, config.sandbox.max_boxes)

    def lease(self, entry: Entry) -> AbstractAsyncContextManager[Lease | None]:
        recipe = self._recipe(entry)
        return self.pool.lease(recipe) if recipe else nullcontext()

    async def server_tools(self, entry: Entry) -> dict[str, dict[str, ToolSchema]]:
        """By address, the tools of the MCP servers in this entry's image."""
        recipe = self._recipe(entry)
        if not (recipe and recipe.servers):
            return {}
        async with self._asking_servers[recipe.image]:
            if recipe.image not in self._server_tools:
                instance = await self._start(recipe._replace(has_tools=False))
                try:
                    self._server_tools[recipe.image] = {
                        one: (await instance.server(one)).tools for one in recipe.servers
                    }
                finally:
                    await instance.close()
        return self._server_tools[recipe.image]

    async def try_out_patiently(self, entry: Entry) -> None:
        """An image that doesn't work is refused at once, but not one whose trial met a restart of the engine."""
        try:
            await self._try_out(entry)
        except (Refused, Unavailable):
            if not await self._provider.wait_out_outage(self._project.settings.config.rollout.outage_timeout):
                raise
            await self._try_out(entry)

    async def _try_out(self, entry: Entry) -> None:
        """Import the project's code in a box that no model will see. Files never imported here are described."""
        recipe = self._recipe(entry)
        assert recipe is not None
        await self._prepare(recipe)
        await self.server_tools(entry)
        tools, rewards = self._project.tools, self._project.rewards
        used = [
            functions
            for functions, names in ((tools, entry.tools), (rewards, entry.rewards))
            if _uses(functions, names)
        ]
        if used:
            instance = await self._start(recipe._replace(has_tools=False, servers=()))
            try:
                for functions in used:
                    await _import(instance, functions, recipe.image)
            finally:
                await instance.close()

    def _recipe(self, entry: Entry) -> Recipe | None:
        tools = self._project.tools
        has_tools = _uses(tools, entry.tools)
        servers = self._addresses if entry.tools is None or set(entry.tools) - tools.defined.keys() else ()
        needs_python = has_tools or _uses(self._project.rewards, entry.rewards)
        if not (entry.docker and (needs_python or servers)):
            return None
        return Recipe(entry.docker, tuple(sorted(entry.docker_env.items())), has_tools, servers, needs_python)

    async def _prepare(self, recipe: Recipe) -> None:
        """Episodes that come together share one attempt. After a failure, the next to come tries again."""
        attempt = self._prepared.get(key := (recipe.image, recipe.needs_python))
        if attempt is None or (attempt.done() and attempt.exception()):
            preparing = self._provider.prepare(recipe.image, needs_python=recipe.needs_python)
            attempt = self._prepared[key] = asyncio.create_task(preparing)
        await asyncio.shield(attempt)

    async def _start(self, recipe: Recipe) -> Instance:
        try:
            await self._prepare(recipe)
        except Refused as refusal:  # one image of many must not end a run that is under way
            raise Unavailable(str(refusal)) from refusal
        new_box = partial(self._provider.create, recipe.image, self._secrets | dict(recipe.environment))
        instance = Instance(await new_box(), self._project, self._secrets, new_box)
        try:
            if recipe.has_tools:
                await instance.load(self._project.tools)
            for address in recipe.servers:
                await instance.server(address)
        except BaseException as error:
            await instance.close()
            if isinstance(error, UserCodeError):  # the model has not acted yet, so it is not to blame
                raise Unavailable(f"tools.py can't be imported in {recipe.image}: {error}") from error
            raise
        return instance


def _uses(functions: Functions, names: Iterable[str] | None) -> bool:
    return bool(functions.sandboxed if names is None else functions.sandboxed.intersection(names))


async def _import(instance: Instance, functions: Functions, image: str) -> None:
    try:
        described = (await instance.load(functions))["functions"]
    except UserCodeError as error:
        raise functions.import_refusal(error, PROJECT_ROOT, f"in a sandbox of {image}: ") from error
    if not functions.described:
        functions.adopt(described, PROJECT_ROOT)
        for name in functions.defined.keys() - functions.sandboxed:
            cause = f"the {functions.kind} {name} runs on this machine, but only a sandbox has imported its file"
            raise Refused(cause, f"write @{functions.kind} directly above it", *functions.defined[name].place)
