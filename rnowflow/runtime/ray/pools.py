"""The samplers, teachers and rollout workers as the loop sees them. What a dying replica held is done again."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from rnowflow.interfaces import Sampler
from rnowflow.learner.batch import shares
from rnowflow.rollouts.scorer import RewardResult
from rnowflow.runtime.ray.actor_group import ActorGroup
from rnowflow.runtime.ray.actor_manager import Actor, ActorManager
from rnowflow.runtime.ray.calls import Lost, SamplerLost, WeightsLost
from rnowflow.runtime.ray.layout import WorkerSlot
from rnowflow.types import Completion, Entry, Episode, Group, Request
from rnowflow.utils.tasks import cancel_all, gather

BringUp = Callable[[Actor], Awaitable[None]]


class Pool:
    def __init__(self, crew: ActorManager, seats: Sequence[WorkerSlot], bring_up: BringUp) -> None:
        self.watchdog = crew.watchdog
        self.teams = [ActorGroup(crew, [seat], lambda actors: bring_up(actors[0])) for seat in seats]
        self._load: Counter[ActorGroup] = Counter()

    async def close(self) -> None:
        await asyncio.gather(*(team.close() for team in self.teams))

    async def call(self, task: str, method: str, *arguments: Any) -> Any:
        async def persist() -> Any:
            while True:
                async with self.replica() as actor:
                    return await actor.wait(actor.send(method, *arguments), task)

        return await self.watchdog.guarded(persist())

    @asynccontextmanager
    async def replica(self, death: type[Exception] = Lost) -> AsyncIterator[Actor]:
        """The living one with the least to do. Its `death` ends the block quietly."""
        while not (living := [team for team in self.teams if team.actors]):
            waits = [asyncio.create_task(team.ready()) for team in self.teams]
            try:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                await cancel_all(waits)
        team = min(living, key=self._load.__getitem__)
        actors = team.actors or []
        self._load[team] += 1
        try:
            yield actors[0]
        except death as lost:
            team.report(actors, lost)
        finally:
            self._load[team] -= 1


class Samplers(Sampler):
    def __init__(self, crew: ActorManager, seats: Sequence[WorkerSlot], bring_up: BringUp) -> None:
        self._crew, self._start = crew, bring_up
        self._newest: tuple[Any, int] | None = None
        self._awake = asyncio.Event()
        self._awake.set()
        self.pool = Pool(crew, seats, self._bring_up)

    async def generate(self, request: Request) -> Completion:
        completion: Completion = await self.pool.call("finish a reply", "generate", request)
        return completion

    async def update(self, weights: Mapping[str, Any], version: int) -> None:
        """One that is being replaced takes the newest weights before any request, so it isn't waited for."""
        self._newest = weights["reference"], version
        self._awake.set()
        await self._tell_all(f"adopt the weights of step {version}", "update", *self._newest)

    async def sleep(self) -> None:
        if self._crew.layout.on_gpus and self.pool.teams[0].seats[0].sharing == "in_turn":
            self._awake.clear()
            await self._tell_all("free its memory", "sleep")

    async def close(self) -> None:
        await self.pool.close()

    async def _tell_all(self, task: str, method: str, *arguments: Any) -> None:
        async def tell(team: ActorGroup) -> None:
            if actors := team.actors:
                try:
                    await actors[0].wait(actors[0].send(method, *arguments), task)
                except WeightsLost:  # with the learner, whose loss ends the step
                    await asyncio.Future()
                except Lost as lost:
                    team.report(actors, lost)

        await self.pool.watchdog.guarded(gather(map(tell, self.pool.teams)))

    async def _bring_up(self, actor: Actor) -> None:
        await self._awake.wait()  # or the learner is using the memory that it would take
        await self._start(actor)
        adopted = None
        while (newest := self._newest) is not adopted and newest:
            # Weights that were lost with the learner's node are followed by its successor's, before any request.
            with suppress(WeightsLost):
                await actor.wait(actor.send("update", *newest), "adopt the newest weights")
            adopted = newest


class Teachers:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def annotate(self, episodes: Sequence[Episode]) -> list[Episode]:
        """In consecutive shares, which keeps most groups and their prefixes together."""
        dealt = shares(episodes, len(self._pool.teams))
        scored = await gather(self._pool.call("score episodes", "annotate", share) for share in dealt)
        rows = (row for some in scored for row in some)
        return [replace(episode, teacher_logprobs=row) for episode, row in zip(episodes, rows, strict=True)]


class RolloutWorkers:
    def __init__(self, pool: Pool, samplers: Samplers) -> None:
        self._pool, self._samplers = pool, samplers.pool

    async def group(self, entry: Entry, size: int, step: int | str, temperature: float) -> Group:
        """A group is returned whole or not at all, and its seeds are the same each time, so none counts twice."""

        async def persist() -> Group:
            while True:
                async with self._samplers.replica(SamplerLost) as sampler, self._pool.replica() as worker:
                    task = f"play line {entry.line} with {sampler.seat}"
                    group: Group = await worker.wait(
                        worker.send("group", sampler.handle, entry, size, step, temperature), task
                    )
                    return group

        return await self._pool.watchdog.guarded(persist())

    async def score_reply(self, entry: Entry, reply: str) -> RewardResult:
        verdict: RewardResult = await self._pool.call(
            f"score a reply to line {entry.line}", "score_reply", entry, reply
        )
        return verdict
