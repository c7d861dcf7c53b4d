"""Helpers for running and cancelling asyncio tasks."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


async def gather(coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Run coroutines concurrently, and return their results in order.

    The first exception cancels the rest, unlike in `asyncio.gather`, and is raised without an ExceptionGroup.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def for_each(items: Iterable[Item], work: Callable[[Item], Awaitable[None]], concurrency: int) -> None:
    """Run `work` on every item, `concurrency` at a time. `items` is read lazily, so it may be very long."""
    remaining = iter(items)

    async def worker() -> None:
        for item in remaining:
            await work(item)

    await gather(worker() for _ in range(concurrency))


async def run_to_completion(
    coroutine: Coroutine[Any, Any, Result], unless: Callable[[], bool] = lambda: False
) -> Result:
    """Run a coroutine that must not be left half done, and defer a cancellation to the caller's next await.

    If `unless()` is true when the cancellation arrives, the coroutine is cancelled immediately.
    """
    task, caller, deferred = asyncio.create_task(coroutine), asyncio.current_task(), False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            if unless():
                task.cancel()
                raise
            deferred = True
    result = task.result()
    if deferred and caller:
        caller.uncancel()
        caller.cancel()
    return result


async def cancel_all(tasks: Iterable["asyncio.Future[Any]"]) -> None:
    """Cancel the tasks and wait until they have ended. Their exceptions are dropped."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
