"""The callback through which a workflow reports how many of its items are done."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol


class ProgressBar(Protocol):
    """Opens a progress bar, and yields a function to call whenever an item is finished."""

    def __call__(self, label: str, total: int, done: int = 0) -> AbstractContextManager[Callable[[], None]]: ...


def no_progress_bar(label: str, total: int, done: int = 0) -> AbstractContextManager[Callable[[], None]]:
    return nullcontext(lambda: None)
