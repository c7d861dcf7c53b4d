"""Live progress on stderr: a line for each step and, on a terminal, a progress bar beneath the lines."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from rich import progress

from rnowflow.cli import terminal
from rnowflow.workflows.background import announce
from rnowflow.workflows.progress import TextDisplay


class TerminalDisplay(TextDisplay):
    """The display of the command line. If stderr is not a terminal, it writes plain lines only."""

    def __init__(self) -> None:
        super().__init__(terminal.note)
        self._advance_training_bar: Callable[[], None] = lambda: None

    def started(self, run: Path) -> None:
        announce(run)

    def step(self, metrics: Mapping[str, float], last_step: int) -> None:
        super().step(metrics, last_step)
        self._advance_training_bar()

    @contextmanager
    def training(self, step: int, last_step: int) -> Iterator[None]:
        if sys.stderr.isatty():
            with _progress_bar("Training", last_step, step) as self._advance_training_bar:
                yield
        else:
            with super().training(step, last_step):
                yield

    @contextmanager
    def counting(self, label: str, total: int | None, done: int = 0) -> Iterator[Callable[[], None]]:
        counter: Callable[..., AbstractContextManager[Callable[[], None]]]
        counter = _progress_bar if sys.stderr.isatty() else super().counting
        with counter(label, total, done) as advance:
            yield advance


@contextmanager
def _progress_bar(label: str, total: int | None, done: int) -> Iterator[Callable[[], None]]:
    with progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=terminal.console(),
        transient=True,
        refresh_per_second=2,
    ) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda: bar.advance(task)
