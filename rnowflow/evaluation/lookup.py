"""Finds a stored score by the name that a user gives it: a saved eval, `RUN` or `RUN@STEP`."""

import logging
from dataclasses import dataclass
from pathlib import Path

from rnowflow.errors import Refused, suggest
from rnowflow.evaluation import history
from rnowflow.evaluation.results import Result
from rnowflow.evaluation.saved import SavedEval
from rnowflow.project.dataset import Dataset
from rnowflow.project.load import load_project
from rnowflow.project.project import Project
from rnowflow.runs.folder import RunFolder
from rnowflow.runs.sources import project_of
from rnowflow.utils.home import eval_folder

log = logging.getLogger(__name__)

# Rescoring stored replies doesn't need their model, which may have been deleted.
_NO_MODEL = ["model.path=none", "evals=[]"]


@dataclass(frozen=True)
class StoredScore:
    """The result of a saved eval or of one of a run's evals, and where its episodes are."""

    label: str
    result: Result
    episodes_file: Path
    owner: SavedEval | RunFolder

    def load_project(self) -> tuple[Project, Dataset | None]:
        """Load the project that was scored, with its current code and its stored settings, and the rows."""
        if isinstance(self.owner, SavedEval):
            project = self.owner.load_project(None, _NO_MODEL, warn=False)
        else:
            by_row = "split" not in self.owner.record()
            project = load_project(
                project_of(self.owner), _NO_MODEL, stored=self.owner.config_file, split_by_row=by_row
            )
        return project, project.held_out


def find_score(name: str, periodic: str = "") -> StoredScore:
    """Return the score that `name` refers to. `periodic` selects one of a run's periodic evals."""
    if eval_folder(name):
        if periodic:
            raise Refused(
                f"{name} is a saved eval, but --eval selects one of a run's periodic evals", "remove --eval"
            )
        saved = SavedEval.find(name)
        return StoredScore(f"{saved.id}, of {saved.result['model']}", saved.result, saved.episodes_file, saved)

    run_name, separator, step = name.rpartition("@")
    run_name, step = (run_name, step) if separator and step.isdecimal() else (name, "")
    if RunFolder.locate(run_name) is None:
        fix = "see `rnowflow evals` and `rnowflow status`; for any other model, first run `rnowflow eval -m MODEL`"
        raise Refused(f"{name!r} is neither a saved eval nor a run", fix)
    run = RunFolder.find(run_name)
    if periodic and periodic not in (names := history.periodic_names(run)):
        raise Refused(f"{run_name} has no periodic eval {periodic!r}", suggest(periodic, names))
    steps = run.evaluated_steps(periodic)
    chosen, kind = int(step) if step else max(steps, default=0), periodic or "held-out"
    if (result := history.load_score(run, chosen, periodic)) is None:
        fix = (
            f"it has one for step {', '.join(map(str, steps))}"
            if steps
            else "score each model with `rnowflow eval -m MODEL`, and compare those evals. A run is scored before "
            "and after training only if it has held-out rows: eval.jsonl, data.val_split, or `eval_rows` in Python"
        )
        raise Refused(f"{run_name} has no {kind} result{f' for step {step}' if step else ''}", fix)
    if not step and chosen < (last := run.last_metrics().get("step", 0)):
        log.warning("%s has trained to step %d, but its last %s result is of step %d.", name, last, kind, chosen)
    label = f"{run.record()['id']} at step {chosen}" + (f", on {periodic}" if periodic else "")
    return StoredScore(label, result, history.episodes_file(run, chosen, periodic), run)
