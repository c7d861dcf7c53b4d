"""The pool's bookkeeping, with fake boxes that count their users. Real ones are in test_sandboxed_episodes.py."""

import asyncio
import random

import pytest

from rnowflow.api import Unavailable
from rnowflow.sandboxing.pool import BoxPool, BoxSpec


class FakeBackend:
    def __init__(self, rng=None):
        self.rng, self.open, self.most_open = rng, set(), 0

    async def start(self, spec):
        await asyncio.sleep(self.rng.random() / 500 if self.rng else 0)
        if self.rng and self.rng.random() < 0.1:
            raise Unavailable("no box")
        self.open.add(box := FakeBox(self, spec))
        self.most_open = max(self.most_open, len(self.open))
        return box


class FakeBox:
    is_stale = False

    def __init__(self, backend, spec):
        self.backend, self.spec, self.users = backend, spec, 0

    async def finish(self):
        pass

    async def close(self):
        self.backend.open.remove(self)


@pytest.mark.parametrize("seed", range(8))
def test_boxes_are_bounded_never_reused_and_all_removed(seed):
    rng = random.Random(seed)
    backend, specs, warm = (
        FakeBackend(rng),
        [BoxSpec(str(n)) for n in range(rng.choice([1, 3, 50]))],
        rng.choice([0, 3]),
    )

    async def episode(pool):
        spec = rng.choice(specs)
        async with pool.lease(spec) as lease:
            await asyncio.sleep(rng.random() / 50)
            if rng.random() < 0.8:
                box = await lease.instance()
                box.users += 1
                await asyncio.sleep(rng.random() / 500)
                assert (box.spec, box.users, await lease.instance()) == (spec, 1, box)

    async def run():
        pool = BoxPool(backend.start, warm, max_boxes=5)
        tasks = [asyncio.create_task(episode(pool)) for _ in range(60)]
        for task in tasks[::4]:
            asyncio.get_running_loop().call_later(rng.random() / 40, task.cancel)
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        await pool.close()
        return outcomes

    outcomes = asyncio.run(run())
    assert all(isinstance(outcome, Unavailable | asyncio.CancelledError | None) for outcome in outcomes)
    assert outcomes.count(None) > 30
    assert backend.most_open <= 5 + warm
    assert not backend.open


def test_a_box_is_ready_before_the_first_call_and_for_the_next_step():
    backend = FakeBackend()

    async def run():
        pool = BoxPool(backend.start, warm=4, max_boxes=4)
        for _ in range(2):
            async with pool.lease(BoxSpec("a")) as lease:
                await asyncio.sleep(0.01)
                (ready,) = backend.open
                assert await lease.instance() is ready
            await asyncio.sleep(0.01)
            assert len(backend.open - {ready}) == len(backend.open) == 1
        await pool.close()

    asyncio.run(run())


def test_a_box_that_failed_while_it_was_warming_is_not_handed_out():
    backend, errors = FakeBackend(), [Unavailable("the engine was restarting")]

    async def start(spec):
        if errors:
            raise errors.pop()
        return await backend.start(spec)

    async def run():
        pool = BoxPool(start, warm=1, max_boxes=1)
        async with pool.lease(BoxSpec("a")) as lease:
            await asyncio.sleep(0.01)
            assert await lease.instance() in backend.open
        await pool.close()

    asyncio.run(run())


def test_a_warm_box_that_an_outage_spoiled_is_removed_and_not_handed_out():
    backend = FakeBackend()

    async def run():
        pool = BoxPool(backend.start, warm=1, max_boxes=1)
        async with pool.lease(BoxSpec("a")) as lease:
            await asyncio.sleep(0.01)
            (spoiled,) = backend.open
            spoiled.is_stale = True
            assert await lease.instance() is not spoiled
        await pool.close()

    asyncio.run(run())
    assert not backend.open
