"""When the next recovery checkpoint is due."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from rnowflow.project.load import Project
from rnowflow.runs.folder import RunFolder

log = logging.getLogger(__name__)

MAX_SHARE = 0.05
"""Of a run's time, for saving."""

_SHORTEST_SECONDS = 120.0
_TARGET_SHARE = MAX_SHARE / 2  # the rest is for the checkpoint at the end, and for saves that are slower
_GUESSED_SECONDS_A_PARAMETER = 12 / 1e9  # a float32 weight and AdamW's two moments, at 1 GB/s
_WORTH_A_WARNING_SECONDS = 1.0


class CheckpointSpacing:
    """Spaces checkpoints by how long the last one took to save, unless `trainer.checkpoint_minutes` is set."""

    def __init__(self, project: Project, run: RunFolder) -> None:
        self._project, self._run = project, run
        self._minutes = project.settings.config.trainer.checkpoint_minutes
        self._cost: float | None = run.record().get("checkpoint_seconds")
        self._saved_at = monotonic()
        self._warned = False

    def is_due(self) -> bool:
        waited = monotonic() - self._saved_at
        if self._minutes is None:
            return waited >= _SHORTEST_SECONDS and self._share(waited) <= _TARGET_SHARE
        if waited < 60 * self._minutes:
            return False
        if not self._warned and (self._cost or 0) > _WORTH_A_WARNING_SECONDS and self._share(waited) > MAX_SHARE:
            self._warned = True
            log.warning(
                "A checkpoint takes %.0f s, which at trainer.checkpoint_minutes=%g is %.0f%% of the run's time. "
                "Set that to null to have checkpoints spaced by their cost.",
                self._cost,
                self._minutes,
                100 * self._share(waited),
            )
        return True

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = monotonic()
        yield
        self._saved_at = monotonic()
        self._cost = self._saved_at - started
        self._run.update_record(checkpoint_seconds=self._cost)

    def _share(self, waited: float) -> float:
        """The share of the time since the last checkpoint that one saved now would take."""
        if self._cost is None:
            self._cost = self._guess_cost()
        return self._cost / (waited + self._cost)

    def _guess_cost(self) -> float:
        settings = self._project.settings
        if settings.config.model.tuning != "full":
            return 0.0
        return _GUESSED_SECONDS_A_PARAMETER * settings.model.count_parameters(self._project.model.base)
