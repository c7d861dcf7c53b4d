"""The learner's ranks as the loop sees them: one learner_worker."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import ray

from rnowflow.errors import LearnerLost
from rnowflow.runtime.ray import hosts
from rnowflow.runtime.ray.actor_group import ActorGroup
from rnowflow.runtime.ray.actor_manager import Actor, ActorManager
from rnowflow.runtime.ray.calls import Lost, answer
from rnowflow.runtime.ray.shipping import Shipping
from rnowflow.runtime.workers import LearnerWorker
from rnowflow.types import Batch, Episode, Segment
from rnowflow.utils.tasks import finishing, gather

Result = TypeVar("Result")

_INQUEST_SECONDS = 3


class Learners(LearnerWorker):
    def __init__(self, crew: ActorManager, shipping: Shipping, now: datetime) -> None:
        self._crew, self._shipping, self._now = crew, shipping, now
        self._actors: list[Actor] | None = None
        """Those that hold the run's weights. Their successors don't, until they have been given a checkpoint."""
        self._in_doubt = False
        self.team = ActorGroup(crew, crew.layout.of("learner"), self._bring_up, self._mourn)

    @property
    def between_steps(self) -> bool:
        return self._actors is not None and not self._in_doubt

    async def recover(self) -> None:
        self._actors, self._in_doubt = await self._crew.watchdog.guarded(self.team.ready()), False

    async def context_limit(self) -> int | None:
        """It may be asked of a learner that doesn't hold the run's weights."""
        leader = (await self.team.ready())[0]
        limit: int | None = await leader.wait(leader.send("context_limit"), "describe its model")
        return limit

    async def annotate(self, episodes: Sequence[Episode]) -> list[Episode]:
        return await self._all("read the episodes", "annotate", episodes)  # type: ignore[no-any-return]

    async def update(self, batch: Batch, pace: float, seed: int) -> dict[str, float]:
        return await self._all("finish its update", "update", batch, pace, seed)  # type: ignore[no-any-return]

    async def logprobs(self, episodes: Sequence[Sequence[Segment]]) -> list[list[float]]:
        return await self._all("read the episodes", "logprobs", episodes)  # type: ignore[no-any-return]

    async def peak_memory(self) -> int:
        return await self._all("tell its memory", "peak_memory")  # type: ignore[no-any-return]

    async def snapshot(self) -> Mapping[str, Any]:
        """Only a reference comes here: the weights go straight from the leader's node to the samplers'."""

        async def take(actors: list[Actor]) -> Mapping[str, Any]:
            await gather(actor.wait(actor.send("take_snapshot"), "copy its weights") for actor in actors)
            reference = actors[0].send("snapshot")
            # Until it is stored, its arrays may be the very memory that the next update changes.
            await asyncio.to_thread(ray.wait, [reference], fetch_local=False)
            return {"reference": reference}

        return await self._together(take)

    async def save(self, folder: Path, *, with_optimizer: bool) -> None:
        async def write(actors: list[Actor]) -> None:
            async with self._shipping.filled(actors, folder) as paths:
                await gather(
                    actor.wait(actor.send("save", path, with_optimizer), "save its weights")
                    for actor, path in zip(actors, paths, strict=True)
                )

        await self._together(write)

    async def load(self, checkpoint: Path) -> None:
        async def read(actors: list[Actor]) -> None:
            async with self._shipping.lent(actors, checkpoint) as paths:
                pairs = zip(actors, paths, strict=True)
                await gather(one.wait(one.send("load", path), "load a checkpoint") for one, path in pairs)

        await self._together(read)

    async def _all(self, task: str, method: str, *arguments: Any) -> Any:
        async def call(actors: list[Actor]) -> Any:
            shared = [ray.put(one) for one in arguments] if len(actors) > 1 else arguments
            return (await gather(actor.wait(actor.send(method, *shared), task) for actor in actors))[0]

        return await self._together(call)

    async def _together(self, work: Callable[[list[Actor]], Awaitable[Result]]) -> Result:
        """Ranks that broke off at different places could never meet again, so a cancellation waits."""

        async def attempt() -> Result:
            if (actors := self._actors) is None:
                raise LearnerLost("the learner has died")
            self._in_doubt = True
            try:
                result = await self._crew.watchdog.guarded(work(actors))
            except (Lost, RuntimeError) as error:
                if not (isinstance(error, Lost) or await _has_lost_one(actors)):
                    raise
                self._actors = None
                self.team.report(actors, error if isinstance(error, Lost) else Lost("a rank's process died"))
                raise LearnerLost("the learner has died") from error
            self._in_doubt = False
            return result

        return await finishing(attempt())

    def _mourn(self, cause: str) -> None:
        if self._actors is not None:
            self._actors = None
            self._crew.watchdog.interrupt(LearnerLost(cause))

    async def _bring_up(self, actors: Sequence[Actor]) -> None:
        await self._crew.make_room_for_learners()
        leader, size, on_gpus = actors[0], len(actors), self._crew.layout.on_gpus
        await gather(one.wait(one.handle.run.remote(hosts.import_libraries), "start") for one in actors)
        meeting = leader.whereabouts.scratch / f"ranks-{leader.whereabouts.pid}"
        if any(one.whereabouts.node != leader.whereabouts.node for one in actors):
            meeting = await leader.wait(leader.handle.run.remote(hosts.open_meeting_point), "start")

        async def start(actor: Actor) -> None:
            project, seat = await self._shipping.project_for(actor, on_gpus=on_gpus), actor.seat
            arguments = project, self._now, seat.sharing, seat.index, size, meeting
            await actor.wait(actor.handle.start.remote(hosts.LearnerHost, *arguments), "load the model")

        try:
            await gather(map(start, actors))
        except RuntimeError as error:
            if await _has_lost_one(actors):
                raise Lost("a rank's process died") from error
            raise


async def _has_lost_one(actors: Sequence[Actor]) -> bool:
    """When a rank dies, the others' errors may arrive before the news of it."""
    pings = [asyncio.ensure_future(answer(actor.handle.run.remote(int))) for actor in actors]
    done, waiting = await asyncio.wait(pings, timeout=_INQUEST_SECONDS)
    for ping in waiting:
        ping.cancel()
    return any([isinstance(ping.exception(), Lost) for ping in done])  # noqa: C419
