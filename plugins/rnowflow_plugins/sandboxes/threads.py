"""Runs long blocking calls, such as image builds, in threads that don't delay the process's exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def to_daemon_thread(function: Callable[[], T]) -> T:
    """Call `function` in a daemon thread. With `asyncio.to_thread`, Ctrl-C would wait for it to finish."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rnowflow-sandbox-setup", daemon=True).start()
    return await asyncio.wrap_future(future)
