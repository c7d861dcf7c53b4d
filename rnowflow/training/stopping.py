"""What ends a run early: a signal, `rnowflow stop`, or its budget."""

import asyncio
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from rnowflow.runs.folder import RunFolder
from rnowflow.runs.meter import UsageMeter

log = logging.getLogger(__name__)

Reason = signal.Signals | Literal["budget", "guard"]

_POLL_SECONDS = 0.25
_RECORD_EVERY = 40


def stop_signals() -> list[signal.Signals]:
    """The signals that ask a run to save and stop. SIGHUP is not among them under `nohup`, which ignores it."""
    hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


class Stopper:
    """Watches for the reasons to stop a run, and remembers the first."""

    def __init__(self, run: RunFolder, meter: UsageMeter, budget: float | None) -> None:
        self.reason: Reason | None = None
        self._run, self._meter, self._budget = run, meter, budget

    @contextmanager
    def watching(self, work: asyncio.Task[None]) -> Iterator[None]:
        """Cancels `work` for the first reason that comes, and meanwhile keeps the run's meter up to date."""

        def stop(reason: Reason) -> None:
            if self.reason is None:
                self.reason = reason
                work.cancel()
                log.info("Stopping: saving a checkpoint first.")

        async def poll() -> None:
            while True:
                with suppress(OSError):
                    self._run.update_record(**self._meter.reading())
                for _ in range(_RECORD_EVERY):
                    await asyncio.sleep(_POLL_SECONDS)
                    if self._run.stop_request.exists():
                        stop(signal.SIGTERM)
                    elif self._meter.seconds_until(self._budget) <= 0:
                        stop("budget")

        events, signals = asyncio.get_running_loop(), stop_signals()
        for number in signals:
            events.add_signal_handler(number, stop, number)
        polling = asyncio.create_task(poll())
        try:
            yield
        finally:
            polling.cancel()
            for number in signals:
                events.remove_signal_handler(number)
