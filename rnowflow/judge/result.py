"""The result of `llm_judge`: a score that sync and async rewards alike can await, return or compute with."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any


def awaitable_number(ask: Callable[[], float]) -> Any:
    """Call `ask`, in a thread if an event loop is running, and return its result as an awaitable number."""
    return _Pending(ask) if _in_event_loop() else _Score(ask())


class _Score(float, Coroutine[Any, Any, float]):
    """A float that also passes for a finished coroutine, for `await` and `asyncio.run`."""

    def __await__(self) -> Generator[Any, None, float]:
        yield from ()
        return float(self)

    def send(self, value: Any) -> Any:
        raise StopIteration(float(self))

    def throw(self, error: Any, *legacy: Any) -> Any:
        raise error

    def close(self) -> None:
        pass


class _Pending(Coroutine[Any, Any, float]):
    """A call that runs in a thread, so that those in one `asyncio.gather` overlap. Used as a number, it waits."""

    def __init__(self, ask: Callable[[], float]) -> None:
        from concurrent.futures import Future
        from threading import Thread

        self._future: Future[float] = Future()
        self._future.set_running_or_notify_cancel()
        self._steps = self.__await__()
        Thread(target=self._run, args=[ask], daemon=True).start()

    def _run(self, ask: Callable[[], float]) -> None:
        try:
            self._future.set_result(ask())
        except Exception as error:
            self._future.set_exception(error)

    def __await__(self) -> Generator[Any, None, float]:
        import asyncio

        return (yield from asyncio.wrap_future(self._future).__await__())

    def send(self, value: Any) -> Any:
        return self._steps.send(value)

    def throw(self, error: Any, *legacy: Any) -> Any:
        return self._steps.throw(error, *legacy)

    def close(self) -> None:
        self._steps.close()

    def __float__(self) -> float:
        return self._future.result()


def _blocking_operator(method: str) -> Callable[..., Any]:
    def operate(*operands: Any) -> Any:
        return getattr(float, method)(
            *(float(value) if isinstance(value, _Pending) else value for value in operands)
        )

    return operate


for _name in re.findall(
    r"\w+",
    "add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow "
    "eq ne lt le gt ge neg pos abs bool int round format",
):
    setattr(_Pending, f"__{_name}__", _blocking_operator(f"__{_name}__"))


def _in_event_loop() -> bool:
    with suppress(KeyError, RuntimeError):
        return bool(sys.modules["asyncio"].get_running_loop())
    return False
