"""Starts boxes ahead of the episodes that will need them. None is ever handed out twice."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from rnowflow.sandboxing.instance import Instance
from rnowflow.utils.clock import Clock


class Recipe(NamedTuple):
    """Boxes of one recipe are interchangeable until they are used."""

    image: str
    environment: tuple[tuple[str, str], ...] = ()
    has_tools: bool = False
    servers: tuple[str, ...] = ()
    needs_python: bool = False


class BoxPool:
    """At most `most` boxes are in use, and at most `warm` more are ready or starting."""

    def __init__(self, start: Callable[[Recipe], Awaitable[Instance]], warm: int, most: int) -> None:
        self._start, self._most_warm = start, warm
        self._places = asyncio.Semaphore(most)
        self._warm: list[tuple[Recipe, asyncio.Future[Instance]]] = []
        self._expected: Counter[Recipe] = Counter()
        """How many running episodes have yet to take a box."""
        self._last_recipe: Recipe | None = None
        self._uniform = True
        self._removals: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def lease(self, recipe: Recipe) -> AsyncIterator["Lease"]:
        """A box starts now, while the model writes, and is taken at its first use.

        Leaving the block raises EpisodeFailed if the episode has destroyed or filled its box.
        """
        taken: list[asyncio.Future[Instance]] = []

        async def instance() -> Instance:
            if not taken:
                await self._places.acquire()
                taken.append(self._take(recipe))
            return await asyncio.shield(taken[0])

        self._uniform &= self._last_recipe in (None, recipe)
        self._last_recipe = recipe
        self._expected[recipe] += 1
        self._top_up()
        try:
            yield Lease(instance)
            if taken and _has_started(taken[0]):
                await taken[0].result().finish()
        finally:
            if taken:
                self._remove(taken[0]).add_done_callback(lambda _: self._places.release())
            else:
                self._expected -= Counter([recipe])

    async def close(self) -> None:
        while self._warm:
            self._remove(self._warm.pop()[1])
        await asyncio.gather(*self._removals)

    def _take(self, recipe: Recipe) -> asyncio.Future[Instance]:
        self._drop_broken()
        starting = self._pop_warm([recipe]) or asyncio.ensure_future(self._start(recipe))
        self._expected -= Counter([recipe])
        self._top_up()
        if self._uniform and len(self._warm) < self._most_warm:  # the next step is sure to want the same
            self._warm_up(recipe)
        return starting

    def _drop_broken(self) -> None:
        """An outage leaves the warm boxes dead or cut off, and each would cost an episode a retry."""
        for recipe, starting in list(self._warm):
            if starting.done() and (not _has_started(starting) or starting.result().is_stale):
                self._warm.remove((recipe, starting))
                self._remove(starting)

    def _top_up(self) -> None:
        """Warm a box for each episode that lacks one, making room by dropping those that none awaits."""
        warm = Counter(recipe for recipe, _ in self._warm)
        for recipe in (self._expected - warm).elements():
            if len(self._warm) >= self._most_warm:
                spare = self._pop_warm(Counter(own for own, _ in self._warm) - self._expected)
                if spare is None:
                    return
                self._remove(spare)
            self._warm_up(recipe)

    def _warm_up(self, recipe: Recipe) -> None:
        self._warm.append((recipe, asyncio.ensure_future(self._start(recipe))))

    def _pop_warm(self, recipes: Container[Recipe]) -> asyncio.Future[Instance] | None:
        at = next((at for at, (recipe, _) in enumerate(self._warm) if recipe in recipes), None)
        return None if at is None else self._warm.pop(at)[1]

    def _remove(self, starting: asyncio.Future[Instance]) -> asyncio.Task[None]:
        """In the background: no episode waits for a box to go."""

        async def remove() -> None:
            starting.cancel()
            with suppress(Exception, asyncio.CancelledError):
                await (await starting).close()

        self._removals.add(removal := asyncio.create_task(remove()))
        removal.add_done_callback(self._removals.discard)
        return removal


def _has_started(starting: asyncio.Future[Instance]) -> bool:
    return starting.done() and not starting.cancelled() and starting.exception() is None


class Lease:
    """One episode's claim on a box."""

    def __init__(self, instance: Callable[[], Awaitable[Instance]]) -> None:
        self.instance = instance

    async def ask(self, request: dict[str, Any], timeout: float, clock: Clock) -> dict[str, Any]:
        return await (await self.instance()).ask(request, timeout, clock)
