"""Live progress: a line for each step, and on a terminal a bar beneath them."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

from rich import progress

from rnowflow.cli import terminal
from rnowflow.cli.detaching import announce
from rnowflow.cli.terminal import duration

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


class TerminalDisplay:
    def __init__(self) -> None:
        self._recent_seconds: deque[float] = deque(maxlen=5)
        self._advance: Callable[[], None] = lambda: None

    def started(self, run: Path) -> None:
        announce(run)

    def step(self, metrics: Mapping[str, float], last_step: int) -> None:
        step = int(metrics["step"])
        self._recent_seconds.append(metrics["time/step"])
        counts = {"failed": metrics.get("episodes/failed"), "left out": metrics["episodes/errors"]}
        errors = "".join(f"  {count} {what}" for what, count in counts.items() if count)
        calls = ""
        if "tools/calls" in metrics:
            bad = metrics["tools/failed"] + metrics["tools/invalid"]
            calls = f"  {metrics['tools/calls']} calls" + (f" ({bad} failed)" if bad else "")
        line = (
            f"step {step:>{len(str(last_step))}}/{last_step}  {_headline(metrics)}  "
            f"{metrics['tokens/per_second']:4.0f} tokens/s  {metrics['time/step']:4.1f} s  "
            f"{duration((last_step - step) * fmean(self._recent_seconds))} left{calls}{errors}"
        )
        terminal.note(line)
        log.debug("%s", line)
        self._advance()

    @contextmanager
    def training(self, step: int, last_step: int) -> Iterator[None]:
        with self.counting("Training", last_step, done=step) as self._advance:
            yield

    @contextmanager
    def counting(self, label: str, total: int | None, done: int = 0) -> Iterator[Callable[[], None]]:
        if not sys.stderr.isatty():
            terminal.note(f"{label} ...")
            yield _occasional_lines(label, total, done) if label != "Training" else lambda: None
            return
        columns = progress.TextColumn(label), progress.BarColumn(), progress.MofNCompleteColumn()
        with progress.Progress(
            *columns,
            progress.TimeElapsedColumn(),
            console=terminal.console(),
            transient=True,
            refresh_per_second=2,
        ) as bar:
            task = bar.add_task(label, total=total, completed=done)
            yield lambda: bar.advance(task)


def _occasional_lines(label: str, total: int | None, done: int) -> Callable[[], None]:
    """In a log there is no bar, so a long count says now and then where it is."""
    said_at = time.monotonic()

    def advance() -> None:
        nonlocal done, said_at
        done += 1
        if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
            said_at = time.monotonic()
            terminal.note(f"{label}: {done:,}" + (f" of {total:,}" if total else ""))

    return advance


def _headline(metrics: Mapping[str, float]) -> str:
    if "tokens/sampled" not in metrics:
        return f"loss {metrics['loss']:.4f}"
    shown = {"teacher KL": metrics.get("teacher/kl")}
    if any(key.startswith("rewards/") for key in metrics):
        shown["reward"] = metrics["reward/mean"]
    return "  ".join(f"{name} {value:.3f}" for name, value in shown.items() if value is not None) or "reward none"
