"""The rules during training: each warns once, and a guard interrupts."""

import logging
from collections.abc import Mapping
from typing import Any

from rnowflow.config.schema import Doctor
from rnowflow.doctor.diagnosis import Finding, diagnose, rules
from rnowflow.doctor.reading import chart_of
from rnowflow.interfaces.chart import Row
from rnowflow.runs.folder import RunFolder
from rnowflow.runs.tracking import Tracking

log = logging.getLogger(__name__)

_CHECKS_A_DOUBLING = 16


class GuardTriggered(Exception):
    """A guard's rule has found something."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding["id"])
        self.finding = finding


class LiveMonitor:
    def __init__(self, config: Doctor, resolved: Mapping[str, Any], run: RunFolder, tracking: Tracking) -> None:
        self._resolved, self._run, self._tracking = resolved, run, tracking
        self._guards = {*config.stop_on, *config.rollback_on}
        self._warned: dict[str, int] = run.record().get("warned", {})
        self._rules = {
            name: one for name, one in rules(config.ignore).items() if config.live or name in self._guards
        }
        self._rows: list[Row] = list(run.metrics())

    def reread(self) -> None:
        self._rows = list(self._run.metrics())

    def after_step(self, metrics: Row) -> None:
        """A check reads every step so far, so checks are spaced to cost each step the same."""
        self._rows.append(metrics)
        step = int(metrics["step"])
        due = {
            name: rule for name, rule in self._rules.items() if name in self._guards or name not in self._warned
        }
        if not due or step % (1 << max(0, (step // _CHECKS_A_DOUBLING).bit_length() - 1)):
            return
        findings = diagnose(chart_of(self._run, self._rows, self._resolved), due).findings
        for finding in findings:
            if finding["id"] not in self._warned:
                self._warn(step, finding)
        for finding in findings:
            if finding["id"] in self._guards:
                raise GuardTriggered(finding)

    def _warn(self, step: int, finding: Finding) -> None:
        text = f"{finding['summary']} {finding['evidence']}"
        log.warning("[%s] %s For the causes: rnowflow doctor %s", finding["id"], text, self._run.record()["id"])
        self._tracking.log_note(step, finding["id"], text)
        self._warned[finding["id"]] = step
        self._run.update_record(warned=self._warned)
