"""Puts the actors together as the loop's workers."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime

from rnowflow.interfaces import Sampler
from rnowflow.project.load import Project
from rnowflow.runtime.ray import hosts
from rnowflow.runtime.ray.actor_group import ActorGroup
from rnowflow.runtime.ray.actor_manager import Actor, ActorManager
from rnowflow.runtime.ray.calls import Lost
from rnowflow.runtime.ray.connection import Cluster
from rnowflow.runtime.ray.layout import Layout
from rnowflow.runtime.ray.learners import Learners
from rnowflow.runtime.ray.pools import Pool, RolloutWorkers, Samplers, Teachers
from rnowflow.runtime.ray.shipping import Shipping
from rnowflow.runtime.rollouts import make_demonstrations
from rnowflow.runtime.workers import Episodes, Workers
from rnowflow.utils.tasks import gather


@dataclass
class _Starter:
    """Brings a worker up, the first time and whenever it is replaced."""

    crew: ActorManager
    shipping: Shipping
    now: datetime
    learners: Learners
    teachers: list[ActorGroup] = field(default_factory=list)

    async def context_limit(self) -> int | None:
        while True:
            with suppress(Lost):
                return await self.learners.context_limit()
            await asyncio.sleep(1)  # until the loss has been noticed

    async def teacher(self, actor: Actor) -> None:
        await self._model(actor, hosts.TeacherHost, [self.learners.team])

    async def sampler(self, actor: Actor) -> None:
        await self._model(actor, hosts.SamplerHost, [self.learners.team, *self.teachers])

    async def rollout_worker(self, actor: Actor) -> None:
        project = await self.shipping.project_for(actor, on_gpus=False)
        await actor.wait(actor.handle.start.remote(hosts.RolloutHost, project, self.now), "start its tools")
        context = project.settings.served_context(project.context(await self.context_limit()))
        await actor.wait(actor.send("check_prompts", context), "read the prompts")

    async def _model(self, actor: Actor, host: object, neighbours: Sequence[ActorGroup]) -> None:
        on_gpus = self.crew.layout.on_gpus
        await actor.wait(actor.handle.run.remote(hosts.import_libraries), "start")
        project = await self.shipping.project_for(actor, on_gpus=on_gpus)
        if on_gpus and actor.seat.sharing != "alone":  # it sizes its cache by the memory that they leave
            await gather(team.ready() for team in neighbours)
        await actor.wait(actor.handle.start.remote(host, project, self.now, actor.seat.sharing), "load the model")


@dataclass(kw_only=True)
class RayWorkers(Workers):
    starter: _Starter

    async def publish(self, version: int) -> None:
        self.starter.crew.reached(version)
        await super().publish(version)

    @asynccontextmanager
    async def _passing_sampler(self) -> AsyncIterator[Sampler]:
        crew = self.starter.crew
        assert crew.layout.spare_sampler is not None
        samplers = Samplers(crew, [crew.layout.spare_sampler], self.starter.sampler)
        try:
            yield samplers
        finally:
            await samplers.close()


@asynccontextmanager
async def start_actors(
    cluster: Cluster, layout: Layout, project: Project, now: datetime
) -> AsyncIterator[Workers]:
    async with AsyncExitStack() as stack:
        crew, shipping = ActorManager(cluster, layout, project), Shipping(project)
        stack.push_async_callback(crew.close)
        await crew.placed()
        starter = _Starter(crew, shipping, now, Learners(crew, shipping, now))
        episodes: Episodes
        samplers = teachers = None
        if seats := layout.of("teacher"):
            teachers = Teachers(pool := Pool(crew, seats, starter.teacher))
            starter.teachers = pool.teams
        if not project.supervised:
            samplers = Samplers(crew, layout.of("sampler"), starter.sampler)
            episodes = RolloutWorkers(Pool(crew, layout.of("rollouts"), starter.rollout_worker), samplers)
        await crew.watchdog.guarded(gather(team.ready() for team in crew.teams))
        limit = await crew.watchdog.guarded(starter.context_limit())
        if project.supervised:
            chat = await asyncio.to_thread(project.load_format, now)
            await (episodes := make_demonstrations(project, chat, project.context(limit))).check_prompts(
                project.train
            )
        await starter.learners.recover()
        crew.samplers = samplers

        workers = RayWorkers(
            project=project,
            now=now,
            context_limit=limit,
            episodes=episodes,
            learner_worker=starter.learners,
            sampler=samplers,
            teacher=teachers,
            replaced=crew.replaced,
            starter=starter,
        )
        stack.push_async_callback(workers.withdraw)
        yield workers
