"""Spaces recovery checkpoints so that saving them takes a small share of a run's time."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rnowflow.interfaces import ModelFamily
from rnowflow.runs.folder import RunFolder

log = logging.getLogger(__name__)

_MAX_SHARE = 0.05
"""The largest share of a run's time that saving should take."""

_TARGET_SHARE = _MAX_SHARE / 2  # The other half allows for the final checkpoint, and for saves that are slower.
_MIN_INTERVAL_SECONDS = 120.0
_SECONDS_PER_PARAMETER = 12 / 1e9  # A float32 weight and AdamW's two moments, written at 1 GB/s.
_NEGLIGIBLE_SECONDS = 1.0


def estimate_save_seconds(family: ModelFamily, base: str, tuning: str) -> float:
    """Estimate how long a checkpoint of the model `base` takes to save. An adapter's time is negligible."""
    return _SECONDS_PER_PARAMETER * family.count_parameters(base) if tuning == "full" else 0.0


class CheckpointSpacing:
    """Decides when the next recovery checkpoint is due.

    That is every `minutes` if they are given. Otherwise the interval follows from how long the last save took, or
    from `estimate_seconds` before the first save.
    """

    def __init__(self, minutes: float | None, run: RunFolder, estimate_seconds: Callable[[], float]) -> None:
        self._minutes, self._run, self._estimate_seconds = minutes, run, estimate_seconds
        self._cost: float | None = run.record().get("checkpoint_seconds")
        self._saved_at = monotonic()
        self._warned = False

    def is_due(self) -> bool:
        elapsed = monotonic() - self._saved_at
        if self._minutes is None:
            return elapsed >= _MIN_INTERVAL_SECONDS and self._share(elapsed) <= _TARGET_SHARE
        if elapsed < 60 * self._minutes:
            return False
        if not self._warned and (self._cost or 0) > _NEGLIGIBLE_SECONDS and self._share(elapsed) > _MAX_SHARE:
            self._warned = True
            log.warning(
                "A checkpoint takes %.0f s, which at trainer.checkpoint_minutes=%g is %.0f%% of the run's time. "
                "Set that to null to have checkpoints spaced by their cost.",
                self._cost,
                self._minutes,
                100 * self._share(elapsed),
            )
        return True

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Time the save inside the block, and store its duration for later sessions."""
        started = monotonic()
        yield
        self._saved_at = monotonic()
        self._cost = self._saved_at - started
        self._run.update_record(checkpoint_seconds=self._cost)

    def _share(self, elapsed: float) -> float:
        """Return the share of the time since the last checkpoint that a save at this moment would take."""
        if self._cost is None:
            self._cost = self._estimate_seconds()
        return self._cost / (elapsed + self._cost)
