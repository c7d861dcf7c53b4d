"""Scores the model while it trains: on the project's held-out rows, and on the saved evals that it names."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from rnowflow.errors import Failed
from rnowflow.evaluation.periodic import Periodic
from rnowflow.evaluation.plan import Plan
from rnowflow.evaluation.results import Result, measures
from rnowflow.project.load import Project
from rnowflow.runs.folder import RunFolder
from rnowflow.runtime import Workers
from rnowflow.tracking import Tracking
from rnowflow.training.held_out import measure_held_out
from rnowflow.training.recorder import Display

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Examiner:
    """An evaluation is a report on the run and no part of it, so one that fails is only a warning."""

    project: Project
    periodic: Sequence[Periodic]
    workers: Workers
    run: RunFolder
    tracking: Tracking
    display: Display

    async def held_out(self, step: int, label: str | None = None) -> Result | None:
        config, data = self.project.settings.config, self.project.held_out
        if data is None:
            return None
        if (result := self.run.load_eval(step)) is None:
            await self.workers.published()
            data = data.at_most(config.data.eval_rows, config.seed)
            try:
                with self.display.counting(label, len(data)) if label else nullcontext(lambda: None) as advance:
                    result = await measure_held_out(self.project, self.workers, data, Plan(), advance)
            except Failed as failure:
                log.warning("%s", failure)
                return None
            self.run.save_eval(step, result)
        self._track(step, "eval", result)
        return result

    async def whatever_is_due(self, step: int) -> None:
        every = self.project.settings.config.trainer.eval_step
        if step and every and step % every == 0 and (result := await self.held_out(step)):
            _say("held out", result)
        for one in self.periodic:
            if step % one.every == 0:
                await self._saved(one, step)

    async def _saved(self, wanted: Periodic, step: int) -> None:
        if (result := self.run.load_eval(step, wanted.name)) is None:
            await self.workers.published()
            project = wanted.project
            try:
                async with self.workers.lent_to(project) as workers:
                    with self.display.counting(wanted.name, len(project.train)) as advance:
                        result = await measure_held_out(project, workers, project.train, wanted.plan, advance)
            except Failed as failure:
                log.warning("%s: %s", wanted.name, failure)
                return
            self.run.save_eval(step, result, wanted.name)
            _say(wanted.name, result)
        self._track(step, f"evals/{wanted.name}", result)

    def _track(self, step: int, prefix: str, result: Result) -> None:
        metrics = measures(result) | {"errors": result["errors"]}
        self.tracking.log_metrics(step, {f"{prefix}/{name}": value for name, value in metrics.items()})


def _say(label: str, result: Result) -> None:
    shown = {name: value for name, value in measures(result).items() if not name.startswith("rewards/")}
    log.info("%s  %s", label, "  ".join(f"{name} {value:.4g}" for name, value in shown.items()))
