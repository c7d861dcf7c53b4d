"""Runs the doctor on a run, and writes the HTML report of runs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rnowflow.doctor import diagnosis
from rnowflow.doctor.charts import open_chart
from rnowflow.doctor.report import REPORT_MARKER, report_page
from rnowflow.errors import Refused
from rnowflow.runs import atomic
from rnowflow.runs.folder import LAST
from rnowflow.utils.textfiles import display_path


@dataclass(kw_only=True)
class RunDiagnosis(diagnosis.Diagnosis):
    """What the doctor found in a run. Its fields are the keys that `rnowflow doctor --json` prints."""

    run: str
    """The run's id, or the path of TRL's trainer_state.json."""
    steps: int
    actions: list[dict[str, Any]]
    """The stops and rollbacks that guards carried out during the run."""
    from_trl: bool

    @property
    def summary(self) -> str:
        """How many findings there are, or that the run is too short to judge."""
        if count := len(self.findings):
            return f"{count} finding{'s' * (count > 1)} in {self.steps:,} steps."
        if not self.conclusive:
            needed = max(self.too_short.values())
            return (
                f"too short to judge. Nothing found so far, in {self.steps} of the {needed} steps that it needs."
            )
        return f"nothing found in {self.steps:,} steps, by {len(self.checked)} checks."

    def __repr__(self) -> str:
        findings = "".join(f"\n  {finding['id']}: {finding['summary']}" for finding in self.findings)
        return f"<RunDiagnosis of {self.run}: {self.summary}{findings}>"


def diagnose(run: str | os.PathLike[str] = LAST) -> RunDiagnosis:
    """Look for the reasons why a run isn't learning. `run` may also be TRL's trainer_state.json."""
    label, chart, folder = open_chart(os.fspath(run))
    found = diagnosis.diagnose(chart, diagnosis.rules(chart.settings.get("doctor.ignore", ())))
    actions = folder.record().get("actions", []) if folder else []
    return RunDiagnosis(**vars(found), run=label, steps=len(chart.rows), actions=actions, from_trl=folder is None)


def write_report(runs: Sequence[str], output: Path) -> None:
    """Write one HTML page about these runs. An earlier report is replaced, and any other file is kept."""
    if output.exists() and not (output.is_file() and REPORT_MARKER.encode() in output.read_bytes()[:300]):
        raise Refused("the output exists, and is not a report", "choose another --output", display_path(output))
    page = report_page(list(map(open_chart, runs)))
    output.parent.mkdir(parents=True, exist_ok=True)
    atomic.write_text(output, page)
