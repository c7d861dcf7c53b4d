"""Keeps a tracker in step with a run's folder, which is the source of truth."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rnowflow.config.validate import Settings
from rnowflow.evaluation.history import tracked_scores
from rnowflow.interfaces import RunInfo, TrackerRun
from rnowflow.runs.folder import RunFolder
from rnowflow.runs.tracking import State, Tracking, flatten, plottable
from rnowflow.utils.home import home
from rnowflow.utils.redaction import redact

_ROLLOUTS_EVERY = 10


def tracks_rollouts(step: int, last_step: int | None) -> bool:
    """Return whether the tracker receives a group of this step's rollouts."""
    return step in (1, last_step) or step % _ROLLOUTS_EVERY == 0


class RunTracking(Tracking):
    """Tracks one run from its folder. The run's record says `tracker_behind` until the tracker has everything."""

    def __init__(self, run: RunFolder, settings: Settings, project: str, resolved: Mapping[str, Any]) -> None:
        self._folder, record, config = run, run.record(), settings.config
        info = RunInfo(
            name=redact(config.run.name or config.model.name or record["id"]),
            project=redact(project),
            parameters=flatten(resolved),
            home=home(),
            parent=record.get("tracker_parent"),
            resumes=record.get("tracker_id"),
        )
        run.update_record(tracker_behind=True)
        super().__init__(settings.tracker, info, lambda tracker_id: run.update_record(tracker_id=tracker_id))

    def mirror_folder(self) -> None:
        """Send the tracker what it lacks of the folder, and have it drop any steps that were discarded."""
        record, rows = self._folder.record(), self._folder.metrics()
        history: dict[int, dict[str, float]] = defaultdict(dict)
        for step, metrics in (*((row["step"], row) for row in rows), *tracked_scores(self._folder)):
            history[step] |= plottable(metrics)
        steps = [row["step"] for row in rows if tracks_rollouts(row["step"], record.get("steps"))]

        def send(run: TrackerRun) -> None:
            run.set_metrics(dict(sorted(history.items())))
            for step in run.missing_rollouts(steps):
                self.log_rollouts(step)

        self._enqueue(send)
        for name, (step, text) in record.get("notes", {}).items():
            super().log_note(step, name, text)

    def log_rollouts(self, step: int) -> None:
        """Send the step's first group. It is read from disk at sending time, so an outage fills no memory."""

        def send(run: TrackerRun) -> None:
            group: list[Mapping[str, Any]] = []
            for rollout in self._folder.iter_rollouts(step):
                if rollout["sample"] != len(group):  # The numbering starts again with the second group.
                    break
                group.append(rollout)
            if group:
                run.log_rollouts(step, group)

        self._enqueue(send, retried=False)

    def log_note(self, step: int, name: str, text: str) -> None:
        """Send a note, and store it in the run's record so that `mirror_folder` can send it again."""
        self._folder.update_record(notes=self._folder.record().get("notes", {}) | {name: [step, redact(text)]})
        super().log_note(step, name, text)

    def close(self, state: State, patience: float = 0.0) -> None:
        super().close(state, patience)
        with suppress(OSError):  # The disk may be full.
            self._folder.update_record(tracker_behind=not self.complete)
