"""The rollbacks and stops that the doctor's guards cause."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from rnowflow.config.schema import Doctor
from rnowflow.doctor.diagnosis import Finding
from rnowflow.runs.folder import RunFolder
from rnowflow.runs.tracking import Tracking
from rnowflow.utils.redaction import redact

log = logging.getLogger(__name__)

_Action = dict[str, Any]


@dataclass(frozen=True)
class GuardActions:
    """Decides on a guard's action, and records it under `actions` in run.json, so that it outlasts a resume."""

    config: Doctor
    learning_rate: float
    run: RunFolder
    tracking: Tracking

    @property
    def lr_scale(self) -> float:
        """The factor by which the rollbacks so far have lowered the learning rate."""
        return float(math.prod(action.get("factor", 1) for action in self._history))

    def rollback_target(self, finding: Finding) -> int | None:
        """Return the step of the last intact checkpoint before the finding began, or None if the run must stop."""
        if finding["id"] not in self.config.rollback_on or self._rollbacks >= self.config.max_rollbacks:
            return None
        checkpoints, first_bad_step = self.run.checkpoints, finding["steps"][0]
        earlier = [step for step in checkpoints.steps() if step < first_bad_step]
        return next(filter(checkpoints.at, reversed(earlier)), None)

    def roll_back(self, finding: Finding, step: int, target_step: int) -> None:
        """Record a rollback, and move the steps after `target_step` out of the run's history."""
        factor = self.config.rollback_factor
        learning_rate = self.learning_rate * self.lr_scale * factor
        message = f"Rolled back to step {target_step}, with the learning rate at {learning_rate:.2g}."
        actions = self._announce(finding, step, "rollback", message, to_step=target_step, factor=factor)
        self.run.roll_back(target_step, f"rolled-back/{self._rollbacks + 1}", actions=actions)

    def record_stop(self, finding: Finding, step: int) -> None:
        self.run.update_record(actions=self._announce(finding, step, "stop", "Stopped."))

    @property
    def _history(self) -> list[_Action]:
        return list(self.run.record().get("actions", ()))

    @property
    def _rollbacks(self) -> int:
        return sum(action["action"] == "rollback" for action in self._history)

    def _announce(self, finding: Finding, step: int, kind: str, message: str, **details: Any) -> list[_Action]:
        """Report an action to the log and the tracker, and return the run's actions with it appended."""
        rule, history = finding["id"], self._history
        log.warning("[%s] %s", rule, message)
        self.tracking.log_note(step, f"action-{len(history) + 1}", f"{rule}: {message}")
        action = {"step": step, "rule": rule, "evidence": finding["evidence"], "action": kind, "said": message}
        return [*history, redact(action | details)]
