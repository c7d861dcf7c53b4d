"""Keeps a worker alive: starts its actors, and starts them again when they die."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import ray

from rnowflow.runtime.ray.actor_manager import Actor, ActorManager
from rnowflow.runtime.ray.calls import Lost, answer
from rnowflow.runtime.ray.layout import WorkerSlot
from rnowflow.utils.tasks import cancel_all, gather

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 30


class ActorGroup:
    """Actors that live and die together: all the ranks of a learner, or one replica of anything else."""

    def __init__(
        self,
        crew: ActorManager,
        seats: Sequence[WorkerSlot],
        bring_up: Callable[[Sequence[Actor]], Awaitable[None]],
        on_loss: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._crew, self.seats, self._bring_up, self._on_loss = crew, seats, bring_up, on_loss
        self._handles: list[Any] = []
        self._ready: asyncio.Future[list[Actor]] = _quiet_future()
        self._condemned: asyncio.Future[None] = _quiet_future()
        self._supervising = asyncio.create_task(self._supervise())
        crew.teams.append(self)

    @property
    def actors(self) -> list[Actor] | None:
        """None while it is starting. Raises what has made it give up."""
        return self._ready.result() if self._ready.done() else None

    async def ready(self) -> list[Actor]:
        return await asyncio.shield(self._ready)

    def report(self, actors: Sequence[Actor], lost: Exception) -> None:
        """A caller has found these gone, or out of reach, perhaps before their pulse told."""
        if self.actors is actors:
            self._ready = _quiet_future()
            self._condemned.set_exception(Lost(str(lost)))

    async def close(self, *, last: bool = False) -> None:
        self._crew.teams.remove(self)
        # One that is still starting may be deep in a download, and one that is stuck never answers.
        responsive = self._ready.done() and self._crew.watchdog.silent().keys().isdisjoint(map(str, self.seats))
        patience = _CLOSING_SECONDS if responsive else 1
        await cancel_all([self._supervising])

        async def close_one(seat: WorkerSlot, handle: Any) -> None:
            with suppress(Exception):  # it is killed in any case
                self._crew.relay(seat, await asyncio.wait_for(answer(handle.close.remote(last=last)), patience))

        await asyncio.gather(*map(close_one, self.seats, self._handles))
        _kill(self._handles)

    async def _supervise(self) -> None:
        try:
            while True:
                self._handles, self._condemned = [self._crew.spawn(seat) for seat in self.seats], _quiet_future()
                try:
                    await self._live()
                except Lost as lost:
                    if self._ready.done():
                        self._ready = _quiet_future()
                    _kill(self._handles)
                    self._crew.note_death(lost.seat or self.seats[0], str(lost))
                    self._on_loss(str(lost))
        except Exception as error:
            if self._ready.done():
                self._ready = _quiet_future()
            self._ready.set_exception(error)
            self._crew.watchdog.interrupt(error)

    async def _live(self) -> None:
        actors = await gather(map(self._crew.greet, self.seats, self._handles))

        async def serve() -> None:
            await self._bring_up(actors)
            for one in actors:
                log.debug("Started %s as process %d on %s.", one.seat, one.whereabouts.pid, one.whereabouts.host)
            self._ready.set_result(actors)
            await asyncio.shield(self._condemned)

        await gather([serve(), *map(self._crew.listen, actors)])


def _kill(handles: Iterable[Any]) -> None:
    for handle in handles:
        ray.kill(handle)


def _quiet_future() -> "asyncio.Future[Any]":
    """One whose error need never be looked at."""
    future = asyncio.get_running_loop().create_future()
    future.add_done_callback(lambda _: future.cancelled() or future.exception())
    return future
