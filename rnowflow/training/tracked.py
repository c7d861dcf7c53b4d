"""Keeps a tracker equal to a run's folder, which is the record that counts."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

from rnowflow.config.validate import Settings
from rnowflow.evaluation.history import tracked_scores
from rnowflow.interfaces import RunInfo, TrackerRun
from rnowflow.runs.folder import RunFolder
from rnowflow.runs.tracking import State, Tracking, flatten, plottable
from rnowflow.utils.home import home
from rnowflow.utils.redaction import redact

_ROLLOUTS_EVERY = 10


def shows_rollouts(step: int, last_step: int | None) -> bool:
    """Whether the tracker gets a group of this step's rollouts."""
    return step in (1, last_step) or step % _ROLLOUTS_EVERY == 0


class RunTracking(Tracking):
    """The tracking of one run. Its record says `tracker_behind` until the tracker has received everything."""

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
        """Have the tracker add what it lacks of the folder, and drop the steps that are no longer there."""
        record, rows = self._folder.record(), self._folder.metrics()
        history: dict[int, dict[str, float]] = defaultdict(dict)
        for step, metrics in (*((row["step"], row) for row in rows), *tracked_scores(self._folder)):
            history[step] |= plottable(metrics)
        steps = [row["step"] for row in rows if shows_rollouts(row["step"], record.get("steps"))]

        def send(run: TrackerRun) -> None:
            run.set_metrics(dict(sorted(history.items())))
            for step in run.missing_rollouts(steps):
                self.log_rollouts(step)

        self._enqueue(send)
        for name, (step, text) in record.get("notes", {}).items():
            super().log_note(step, name, text)

    def log_rollouts(self, step: int) -> None:
        """The step's first group. It is read when its turn comes, so an outage piles up no episodes in memory."""

        def send(run: TrackerRun) -> None:
            rollouts = enumerate(self._folder.iter_rollouts(step))
            if group := [rollout for _, rollout in takewhile(lambda at: at[0] == at[1]["sample"], rollouts)]:
                run.log_rollouts(step, group)

        self._enqueue(send, retried=False)

    def log_note(self, step: int, name: str, text: str) -> None:
        self._folder.update_record(notes=self._folder.record().get("notes", {}) | {name: [step, redact(text)]})
        super().log_note(step, name, text)

    def close(self, state: State, patience: float = 0.0) -> None:
        super().close(state, patience)
        with suppress(OSError):  # on a full disk
            self._folder.update_record(tracker_behind=not self.complete)
