"""Running coroutines side by side."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


async def gather(coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Results in order. The first failure cancels the rest and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def for_each(items: Iterable[Item], work: Callable[[Item], Awaitable[None]], at_once: int) -> None:
    """Items are taken as they are needed, so there may be any number."""
    remaining = iter(items)

    async def work_through() -> None:
        for item in remaining:
            await work(item)

    await gather(work_through() for _ in range(at_once))


async def finishing(coroutine: Coroutine[Any, Any, Result], unless: Callable[[], bool] = lambda: False) -> Result:
    """Work that must not be left half done. A cancellation waits for it, and comes at the caller's next await."""
    task, caller, postponed = asyncio.create_task(coroutine), asyncio.current_task(), False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            if unless():
                task.cancel()
                raise
            postponed = True
    result = task.result()
    if postponed and caller:
        caller.uncancel()
        caller.cancel()
    return result


async def cancel_all(tasks: Iterable["asyncio.Future[Any]"]) -> None:
    """Returns once they have ended, however they did."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
