"""A training run, as the Python API returns it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rnowflow.errors import Failed, Refused
from rnowflow.evaluation import history
from rnowflow.runs.folder import LAST, RunFolder, State
from rnowflow.runs.sources import project_of
from rnowflow.utils.yamlfiles import read_yaml
from rnowflow.workflows.eval_result import EvalResult
from rnowflow.workflows.progress import duration


@dataclass(frozen=True)
class Run:
    """A training run. Each attribute is read from the run's folder when it is used, so it is always current.

    A `Run` is path-like, so it can stand wherever a run's id or folder can, as in `train(model=run)`.
    """

    dir: Path
    """The run's folder."""

    @property
    def id(self) -> str:
        return str(self._folder.record()["id"])

    @property
    def state(self) -> State:
        """One of "running", "finished", "stopped" and "failed"."""
        return self._folder.state()

    @property
    def step(self) -> int:
        """The number of training steps taken."""
        return int(self._folder.last_metrics().get("step", 0))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One dict for each step, as in metrics.jsonl."""
        return self._folder.metrics()

    @property
    def config(self) -> dict[str, Any]:
        """Every config key with the value that the run used. Secrets are replaced by their names."""
        return read_yaml(self._folder.config_file).values

    @property
    def project(self) -> Path:
        """The folder of the project that the run trains on."""
        return project_of(self._folder)

    @property
    def model_dir(self) -> Path | None:
        """The folder of the trained adapter or model, or None if the run has only written checkpoints so far."""
        return self._folder.model_folder if self._folder.model_folder.is_dir() else None

    @property
    def held_out(self) -> dict[int, EvalResult]:
        """The results on the held-out rows, by step. Step 0 is the model before training."""
        folder = self._folder
        return {
            step: EvalResult(result, f"{self.dir}@{step}", history.episodes_file(folder, step))
            for step in folder.evaluated_steps()
            if (result := history.load_score(folder, step))
        }

    def episodes(self, step: int | None = None) -> list[dict[str, Any]]:
        """Read the episodes that a training step sampled. The default is the last step."""
        last_step = self.step
        if not 1 <= (step := last_step if step is None else step) <= last_step:
            fix = f"choose a step from 1 to {last_step}" if last_step else "wait until it has taken one"
            raise Refused(f"the run {self.id} has no step {step}", fix)
        return self._folder.rollouts(step)

    def __fspath__(self) -> str:
        return str(self.dir)

    def __repr__(self) -> str:
        return f"<Run {self.id}, {self.state} at step {self.step}, in {self.dir}>"

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(self.dir)


class Stopped(Failed):
    """Training ended early, because a guard, `rnowflow stop` or a signal stopped it. Its progress is saved."""

    def __init__(self, message: str, run: Run) -> None:
        super().__init__(message, run)
        self.run = run

    def __str__(self) -> str:
        return str(self.args[0])


def load_run(run: str | os.PathLike[str] = LAST) -> Run:
    """Open a run by its id or its folder. "last" is the run that was started or resumed most recently."""
    return Run(RunFolder.find(os.fspath(run)).path)


def usage(record: Mapping[str, Any]) -> str:
    """Describe the time and the money that a run has spent, from its record."""
    unknown = "unknown, since runtime.price_per_hour is not set"
    cost = unknown if record["cost"] is None else f"${record['cost']:,.2f}"
    return f"Duration: {duration(record['seconds'])}. Cost: {cost}."
