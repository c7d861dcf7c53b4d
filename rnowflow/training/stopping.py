"""Stops a run early on a signal, on `rnowflow stop`, or when its budget is spent."""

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
_POLLS_PER_METER_UPDATE = 40


def stop_signals() -> list[signal.Signals]:
    """Return the signals that ask a run to save and stop. SIGHUP is left out under `nohup`, which ignores it."""
    hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


class Stopper:
    """Watches for reasons to stop a run, and keeps the first in `reason`."""

    def __init__(self, run: RunFolder, meter: UsageMeter, budget: float | None) -> None:
        self.reason: Reason | None = None
        self._run, self._meter, self._budget = run, meter, budget

    @contextmanager
    def watching(self, training: asyncio.Task[None]) -> Iterator[None]:
        """Cancel `training` when there is a reason to stop, and keep the run's recorded time and cost current."""

        def stop(reason: Reason) -> None:
            if self.reason is None:
                self.reason = reason
                training.cancel()
                log.info("Stopping: saving a checkpoint first.")

        async def poll() -> None:
            while True:
                with suppress(OSError):
                    self._run.update_record(**self._meter.reading())
                for _ in range(_POLLS_PER_METER_UPDATE):
                    await asyncio.sleep(_POLL_SECONDS)
                    if self._run.stop_request.exists():
                        stop(signal.SIGTERM)
                    elif self._meter.seconds_until(self._budget) <= 0:
                        stop("budget")

        event_loop, signals = asyncio.get_running_loop(), stop_signals()
        for signum in signals:
            event_loop.add_signal_handler(signum, stop, signum)
        polling = asyncio.create_task(poll())
        try:
            yield
        finally:
            polling.cancel()
            for signum in signals:
                event_loop.remove_signal_handler(signum)
