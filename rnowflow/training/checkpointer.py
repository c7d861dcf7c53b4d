"""Decides when a run saves a checkpoint, and which checkpoints it keeps."""

from functools import partial

from rnowflow.config.schema import Config
from rnowflow.runs.checkpoints import RECOVERY_KEPT, Checkpoints, Progress
from rnowflow.runtime.workers import LearnerWorker
from rnowflow.training.spacing import CheckpointSpacing

_KEPT_FOR_ROLLBACKS = 8


class Checkpointer:
    """Saves a run's checkpoints.

    Those of `trainer.save_step` are permanent. The others serve recovery from a crash or a guard's rollback, and
    only the newest few are kept.
    """

    def __init__(
        self,
        config: Config,
        checkpoints: Checkpoints,
        learner: LearnerWorker,
        spacing: CheckpointSpacing,
        start: Progress,
    ) -> None:
        self._seed, self._save_step, self._doctor = config.seed, config.trainer.save_step, config.doctor
        self._checkpoints, self._spacing = checkpoints, spacing
        self._write = partial(learner.save, with_optimizer=True)
        self._recorded = self._saved = start

    def mark_recorded(self, progress: Progress) -> None:
        """Allow a step to be saved, once its metrics are on disk. A checkpoint must never be ahead of them."""
        self._recorded = progress

    def forget_unsaved(self) -> None:
        """Forbid saving the steps since the last checkpoint, because their weights are lost or abandoned."""
        self._recorded = self._saved

    def reset(self, progress: Progress) -> None:
        """Continue from a checkpoint that has just been restored."""
        self._recorded = self._saved = progress

    async def save_if_due(self, progress: Progress) -> None:
        for_rollback = self._doctor.rollback_on and progress.step % self._doctor.checkpoint_step == 0
        if self._is_permanent(progress.step) or for_rollback or self._spacing.is_due():
            await self.save(progress)

    async def save(self, progress: Progress) -> None:
        """Save a checkpoint, unless the step is already saved or its metrics could not be written."""
        if progress == self._saved or progress != self._recorded:
            return
        permanent = self._is_permanent(progress.step)
        kept = _KEPT_FOR_ROLLBACKS if self._doctor.rollback_on else RECOVERY_KEPT
        with self._spacing.saving():
            await self._checkpoints.save(progress, self._seed, self._write, permanent=permanent, kept=kept)
        self._saved = progress

    async def save_rollback_origin(self, progress: Progress) -> None:
        """Save the initial weights if rollbacks are enabled, so that even the first steps can be undone."""
        if self._doctor.rollback_on and not self._checkpoints.steps():
            await self._checkpoints.save(progress, self._seed, self._write, permanent=True)

    def _is_permanent(self, step: int) -> bool:
        return self._save_step > 0 and step % self._save_step == 0
