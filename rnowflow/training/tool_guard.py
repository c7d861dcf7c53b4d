"""Stops a run in which no tool call has ever worked, before the model learns to do without its tools."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from rnowflow.config.schema import Sandbox
from rnowflow.errors import Refused
from rnowflow.project.dataset import Dataset
from rnowflow.runs.folder import RunFolder
from rnowflow.types import Group

log = logging.getLogger(__name__)

_MIN_FAILURES = 4


class ToolGuard:
    """Warns of each tool that always fails, and stops the run if all of them do and `may_stop` is set.

    Invalid calls don't count as failures: they are the model's own mistakes, which training corrects.
    `hints` are possible fixes to add to the error.
    """

    def __init__(self, run: RunFolder, may_stop: bool, hints: Sequence[str] = ()) -> None:
        has_worked = any(
            row.get("tools/calls", 0) > row.get("tools/failed", 0) + row.get("tools/invalid", 0)
            for row in run.metrics()
        )
        self._may_stop = may_stop and not has_worked
        self._hints = hints
        self._failures: Counter[str] = Counter()
        self._worked_or_reported: set[str] = set()

    def inspect(self, groups: Sequence[Group]) -> None:
        """Count a step's tool calls. Raise `Refused` if enough have been made and all have failed."""
        calls = [call for group in groups for episode in group.episodes for call in episode.calls]
        if working := {call.name for call in calls if call.outcome == "ok"}:
            self._may_stop = False
            self._worked_or_reported |= working
        failed = [call for call in calls if call.outcome == "failed"]
        self._failures.update(call.name for call in failed)

        if self._may_stop and failed and (total := self._failures.total()) >= _MIN_FAILURES:
            cause = f"all {total} tool calls so far have failed. For example, {failed[0].name}: {failed[0].error}"
            fixes = ["fix the tool", *self._hints, "to train regardless, add rollout.stop_if_tools_fail=false"]
            raise Refused(cause, "; ".join(fixes))
        for call in failed:
            if call.name not in self._worked_or_reported and (count := self._failures[call.name]) >= _MIN_FAILURES:
                self._worked_or_reported.add(call.name)
                log.warning("All %d calls to %s have failed so far. For example: %s", count, call.name, call.error)


def sandbox_hints(sandbox: Sandbox, datasets: Iterable[Dataset], secret_names: Collection[str]) -> list[str]:
    """Return the settings that could give a failing sandboxed tool what it lacks."""
    hints = []
    if any(dataset.image_rows for dataset in datasets):
        if not sandbox.network:
            hints.append("if sandboxes need the network, add sandbox.network=true")
        if secret_names and not sandbox.secrets:
            hints.append(f"if they need secrets, add 'sandbox.secrets=[{','.join(secret_names)}]'")
    return hints
