"""The pool's bookkeeping, with boxes that only count. Real ones are in test_sandboxed_episodes.py."""

import asyncio
import random

import pytest

from rnowflow.api import Unavailable
from rnowflow.sandboxing.pool import BoxPool, BoxSpec


class Boxes:
    def __init__(self, rng=None):
        self.rng, self.open, self.most_open = rng, set(), 0

    async def start(self, spec):
        await asyncio.sleep(self.rng.random() / 500 if self.rng else 0)
        if self.rng and self.rng.random() < 0.1:
            raise Unavailable("no box")
        self.open.add(box := Box(self, spec))
        self.most_open = max(self.most_open, len(self.open))
        return box


class Box:
    is_stale = False

    def __init__(self, boxes, spec):
        self.boxes, self.spec, self.users = boxes, spec, 0

    async def finish(self):
        pass

    async def close(self):
        self.boxes.open.remove(self)


@pytest.mark.parametrize("seed", range(8))
def test_boxes_are_bounded_never_reused_and_all_removed(seed):
    rng = random.Random(seed)
    boxes, specs, warm = Boxes(rng), [BoxSpec(str(n)) for n in range(rng.choice([1, 3, 50]))], rng.choice([0, 3])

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
        pool = BoxPool(boxes.start, warm, max_boxes=5)
        tasks = [asyncio.create_task(episode(pool)) for _ in range(60)]
        for task in tasks[::4]:
            asyncio.get_running_loop().call_later(rng.random() / 40, task.cancel)
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        await pool.close()
        return outcomes

    outcomes = asyncio.run(run())
    assert all(isinstance(one, Unavailable | asyncio.CancelledError | None) for one in outcomes)
    assert outcomes.count(None) > 30
    assert boxes.most_open <= 5 + warm
    assert not boxes.open


def test_a_box_is_ready_before_the_first_call_and_for_the_next_step():
    boxes = Boxes()

    async def run():
        pool = BoxPool(boxes.start, warm=4, max_boxes=4)
        for _ in range(2):
            async with pool.lease(BoxSpec("a")) as lease:
                await asyncio.sleep(0.01)
                (ready,) = boxes.open
                assert await lease.instance() is ready
            await asyncio.sleep(0.01)
            assert len(boxes.open - {ready}) == len(boxes.open) == 1
        await pool.close()

    asyncio.run(run())


def test_a_box_that_failed_while_it_was_warming_is_not_handed_out():
    boxes, faults = Boxes(), [Unavailable("the engine was restarting")]

    async def start(spec):
        if faults:
            raise faults.pop()
        return await boxes.start(spec)

    async def run():
        pool = BoxPool(start, warm=1, max_boxes=1)
        async with pool.lease(BoxSpec("a")) as lease:
            await asyncio.sleep(0.01)
            assert await lease.instance() in boxes.open
        await pool.close()

    asyncio.run(run())


def test_a_warm_box_that_an_outage_spoiled_is_removed_and_not_handed_out():
    boxes = Boxes()

    async def run():
        pool = BoxPool(boxes.start, warm=1, max_boxes=1)
        async with pool.lease(BoxSpec("a")) as lease:
            await asyncio.sleep(0.01)
            (spoiled,) = boxes.open
            spoiled.is_stale = True
            assert await lease.instance() is not spoiled
        await pool.close()

    asyncio.run(run())
    assert not boxes.open
