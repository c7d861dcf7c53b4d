"""Supervises a worker's actors: starts them, and restarts them when they die."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import ray

from rnowflow.runtime.ray.actor_manager import Actor, ActorManager
from rnowflow.runtime.ray.calls import ActorLost, await_result
from rnowflow.runtime.ray.layout import WorkerSlot
from rnowflow.utils.tasks import cancel_all, gather

log = logging.getLogger(__name__)

_CLOSE_TIMEOUT_SECONDS = 30


class ActorGroup:
    """Actors that live and die together: all the ranks of a learner, or one replica of anything else."""

    def __init__(
        self,
        manager: ActorManager,
        slots: Sequence[WorkerSlot],
        initialize: Callable[[Sequence[Actor]], Awaitable[None]],
        on_failure: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._manager, self.slots, self._initialize, self._on_failure = manager, slots, initialize, on_failure
        self._handles: list[Any] = []
        self._ready: asyncio.Future[list[Actor]] = _new_future()
        self._reported_dead: asyncio.Future[None] = _new_future()
        self._supervisor = asyncio.create_task(self._supervise())
        manager.groups.append(self)

    @property
    def actors(self) -> list[Actor] | None:
        """The actors, or None while they start. If the group has given up, this raises the reason."""
        return self._ready.result() if self._ready.done() else None

    async def ready(self) -> list[Actor]:
        return await asyncio.shield(self._ready)

    def report_dead(self, actors: Sequence[Actor], error: Exception) -> None:
        """Restart `actors`, which a caller has found dead or unreachable before their heartbeat failed."""
        if self.actors is actors:
            self._ready = _new_future()
            self._reported_dead.set_exception(ActorLost(str(error)))

    async def close(self, *, last: bool = False) -> None:
        """Stop the actors. With `last`, they also delete the run's scratch folder on their nodes."""
        self._manager.groups.remove(self)
        # An actor that is still starting may be in a long download, and a stuck one never answers.
        responsive = self._ready.done() and self._manager.watchdog.silent().keys().isdisjoint(map(str, self.slots))
        timeout = _CLOSE_TIMEOUT_SECONDS if responsive else 1
        await cancel_all([self._supervisor])

        async def close_actor(slot: WorkerSlot, handle: Any) -> None:
            with suppress(Exception):  # the actor is killed in any case
                heartbeat = await asyncio.wait_for(await_result(handle.close.remote(last=last)), timeout)
                self._manager.forward_logs(slot, heartbeat)

        await asyncio.gather(*map(close_actor, self.slots, self._handles))
        _kill(self._handles)

    async def _supervise(self) -> None:
        try:
            while True:
                self._handles = [self._manager.spawn(slot) for slot in self.slots]
                self._reported_dead = _new_future()
                try:
                    await self._run_until_failure()
                except ActorLost as lost:
                    if self._ready.done():
                        self._ready = _new_future()
                    _kill(self._handles)
                    self._manager.record_death(lost.slot or self.slots[0], str(lost))
                    self._on_failure(str(lost))
        except Exception as error:
            if self._ready.done():
                self._ready = _new_future()
            self._ready.set_exception(error)
            self._manager.watchdog.interrupt(error)

    async def _run_until_failure(self) -> None:
        actors = await gather(map(self._manager.prepare, self.slots, self._handles))

        async def serve() -> None:
            await self._initialize(actors)
            for actor in actors:
                log.debug("Started %s as process %d on %s.", actor.slot, actor.info.pid, actor.info.host)
            self._ready.set_result(actors)
            await asyncio.shield(self._reported_dead)

        await gather([serve(), *map(self._manager.poll_heartbeats, actors)])


def _kill(handles: Iterable[Any]) -> None:
    for handle in handles:
        ray.kill(handle)


def _new_future() -> "asyncio.Future[Any]":
    """Return a future that logs no warning if its exception is never retrieved."""
    future = asyncio.get_running_loop().create_future()
    future.add_done_callback(lambda _: future.cancelled() or future.exception())
    return future
