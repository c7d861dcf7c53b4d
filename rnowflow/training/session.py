"""One process's work on a run: set it up or pick it up, train, and leave it in a known state."""

import asyncio
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from rnowflow.doctor.diagnosis import Finding
from rnowflow.doctor.watch import GuardTriggered, LiveMonitor
from rnowflow.errors import Failed, LearnerLost, Refused
from rnowflow.evaluation.periodic import PeriodicEval
from rnowflow.project.load import Project
from rnowflow.runs import atomic
from rnowflow.runs.checkpoints import Progress
from rnowflow.runs.folder import RunFolder
from rnowflow.runs.meter import UsageMeter
from rnowflow.runs.tracking import CLOSE_SECONDS, State
from rnowflow.runtime import Workers, start_workers
from rnowflow.training.evaluator import Evaluator, refresh_baselines
from rnowflow.training.loop import Loop
from rnowflow.training.recorder import Display, Recorder
from rnowflow.training.schedule import Schedule
from rnowflow.training.stopping import Reason, Stopper
from rnowflow.training.tracked import RunTracking
from rnowflow.utils.logs import logging_to
from rnowflow.utils.redaction import redact
from rnowflow.utils.tasks import finishing
from rnowflow.utils.yamlfiles import to_yaml

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    step: int
    stopped_by: Reason | None
    tracked: bool


async def train(
    project: Project,
    periodic: Sequence[PeriodicEval],
    run: RunFolder,
    display: Display,
    new: dict[str, Any] | None,
) -> Outcome:
    """Start a run with the record `new`, or resume one. A new run leaves no folder if its model is refused."""
    record = new or run.record()
    if not new:
        run.metrics()  # a damaged file is refused before the model loads
    created = datetime.fromisoformat(record["created"])
    meter = UsageMeter(project.settings.config.runtime.price_per_hour, record)
    async with start_workers(project, created, training=True) as workers:
        project = workers.project  # the run records the engine and the context that the planner has chosen
        with run.writing():
            resolved = project.config_to_store(str(run.path))
            if new:
                with run.creating(to_yaml(redact(resolved)), **new, state="running"):
                    if project.model.adapter:  # the original may be pruned or trained on before this run resumes
                        await _save_model(workers, run.start_folder)
            else:
                atomic.write_text(run.config_file, to_yaml(redact(resolved)))
            run.add_to_index()
            with logging_to(run.log_file):
                if not new:  # the learner still holds the weights that the run began with
                    await refresh_baselines(project, periodic, run, workers, display)
                start = await _restore(run, workers)
                return await _Session(project, periodic, run, workers, display, resolved, start).run(meter)


async def _save_model(workers: Workers, path: Path) -> None:
    with atomic.folder(path) as folder:
        await workers.learner.save(folder, with_optimizer=False)


async def _restore(run: RunFolder, workers: Workers) -> Progress:
    """Go to the newest checkpoint. Without one, the learner must hold the weights that the run began with."""
    checkpoint = run.checkpoints.latest()
    progress = checkpoint.progress if checkpoint else Progress()
    if checkpoint is None and run.model_folder.is_dir() and run.record().get("model_step") != 0:
        fix = f"restore its checkpoints, or start a new run from it: rnowflow run --model {run.path}"
        raise Refused("has a trained model but no whole checkpoint to go on from", fix, str(run.path))
    if checkpoint:
        log.info("Resuming after step %d.", progress.step)
        await workers.make_room()  # a learner that was offloaded comes back to its GPU to load
        await workers.learner.load(checkpoint.path)
    run.rewind(progress.step)
    run.update_record(state="running", project=str(workers.project.folder))
    return progress


class _Session:
    def __init__(
        self,
        project: Project,
        periodic: Sequence[PeriodicEval],
        run: RunFolder,
        workers: Workers,
        display: Display,
        resolved: dict[str, Any],
        start: Progress,
    ) -> None:
        self._project, self._run, self._workers, self._display = project, run, workers, display
        config, algorithm = project.settings.config, project.settings.algorithm
        self._write_checkpoint = partial(workers.learner.save, with_optimizer=True)
        self._replaced_before: list[str] = run.record().get("replaced", [])
        self._tracking = RunTracking(run, project.settings, project.name, resolved)
        self._tracking.mirror_folder()
        schedule = Schedule(project.train, config)
        self._recorder = Recorder(project, schedule, run, self._tracking, display, self._write_checkpoint)
        self._recorder.go_on_from(start)
        self._loop = Loop(config, algorithm, schedule, workers, self._recorder, start)
        self._loop.rate_factor = math.prod(action.get("factor", 1) for action in self._actions)
        self._evaluator = Evaluator(project, periodic, workers, run, self._tracking, display)
        self._watch = LiveMonitor(config.doctor, resolved, run, self._tracking)

    async def run(self, meter: UsageMeter) -> Outcome:
        state: State = "failed"
        run_id = self._run.record()["id"]
        stopper = Stopper(self._run, meter, self._loop.config.trainer.max_billing)
        work = asyncio.create_task(self._work_through_losses())
        try:
            with stopper.watching(work):
                try:
                    await work
                except asyncio.CancelledError:
                    await self._save_before_stopping(with_model=stopper.reason == "budget")
                    state = "stopped"
                except GuardTriggered as tripped:
                    await self._save_before_stopping()
                    self._run.update_record(actions=self._with_action(tripped.finding, "stop", "Stopped."))
                    state, stopper.reason = "stopped", "guard"
                except Exception:
                    log.debug("The run failed.", exc_info=True)
                    with suppress(Failed):
                        await self._save_before_stopping()
                    raise
                else:
                    state = "finished"
        finally:
            with suppress(OSError):  # on a full disk; an unlocked run that says "running" reads as failed
                self._run.update_record(state=state, **meter.reading())
                if self._workers.replaced:
                    self._run.update_record(replaced=self._replaced_before + self._workers.replaced)
            log.debug("The run has %s, after step %d.", state, self._loop.progress.step)
            self._tracking.close(state, CLOSE_SECONDS if state == "finished" else 0)
            if not self._tracking.complete:
                log.warning("The tracker lacks part of this run. Send it later: rnowflow sync %s", run_id)
        tracked = self._tracking.run is not None and self._tracking.complete
        return Outcome(self._loop.progress.step, stopper.reason if state == "stopped" else None, tracked)

    async def _save_before_stopping(self, *, with_model: bool = False) -> None:
        try:
            if not self._workers.learner.between_steps:
                raise LearnerLost("its update broke off")
            await self._recorder.checkpoint(self._loop.progress)
            if with_model:
                await self._save_model()
        except LearnerLost as lost:
            raise Failed(f"The steps since the last checkpoint could not be saved: {lost}.") from lost

    async def _work_through_losses(self) -> None:
        loop, lost = self._loop, False
        last_step = loop.schedule.last_step(loop.progress)
        if (wanted := loop.config.trainer.max_steps) and wanted > last_step:
            log.warning(
                "The rows run out at step %d, before trainer.max_steps: raise trainer.num_epochs.", last_step
            )
        log.info("Run %s: %d steps, in %s", self._run.record()["id"], last_step, self._run.path)
        self._run.update_record(steps=last_step)
        self._display.started(self._run.path)
        if loop.config.trainer.eval_step and self._project.held_out is None:
            log.warning("trainer.eval_step has no effect: there are no held-out rows. Set data.val_split.")
        while True:
            with suppress(LearnerLost):
                if lost:
                    await self._workers.learner.recover()
                    await finishing(self._go_back())
                return await self._work()
            lost = True
            self._recorder.forget_unsaved()

    async def _work(self) -> None:
        loop = self._loop
        await self._workers.publish(loop.progress.step)
        if loop.progress.step == 0:
            await self._evaluator.held_out(0, "Held-out, before training")
        await self._evaluator.whatever_is_due(loop.progress.step)
        with self._display.training(loop.progress.step, loop.schedule.last_step(loop.progress)):
            await self._train_guarded()
        await self._recorder.checkpoint(loop.progress)
        await self._save_model()
        await self._evaluator.held_out(loop.progress.step, "Held-out, after training")

    async def _train_guarded(self) -> None:
        async def after_step(metrics: Mapping[str, float]) -> None:
            await self._evaluator.whatever_is_due(int(metrics["step"]))
            self._watch.after_step(metrics)

        config, checkpoints = self._loop.config, self._run.checkpoints
        if config.doctor.rollback_on and not checkpoints.steps():
            await checkpoints.save(self._loop.progress, config.seed, self._write_checkpoint, permanent=True)
        while True:
            try:
                return await self._loop.run(after_step)
            except GuardTriggered as tripped:
                if not await self._roll_back(tripped.finding):
                    raise
                await self._workers.publish(self._loop.progress.step)

    async def _roll_back(self, finding: Finding) -> bool:
        """To the last checkpoint from before the fault began, if that is allowed and there is one."""
        doctor, checkpoints = self._loop.config.doctor, self._run.checkpoints
        number = 1 + sum(action["action"] == "rollback" for action in self._actions)
        healthy = (checkpoints.at(step) for step in reversed(checkpoints.steps()) if step < finding["steps"][0])
        allowed = finding["id"] in doctor.rollback_on and number <= doctor.max_rollbacks
        if not (allowed and (checkpoint := next(filter(None, healthy), None))):
            return False
        step, rate = checkpoint.progress.step, self._loop.config.trainer.learning_rate
        self._loop.rate_factor *= doctor.rollback_factor
        said = f"Rolled back to step {step}, with the learning rate at {rate * self._loop.rate_factor:.2g}."
        actions = self._with_action(finding, "rollback", said, to_step=step, factor=doctor.rollback_factor)
        self._recorder.forget_unsaved()
        self._run.roll_back(step, f"rolled-back/{number}", actions=actions)
        await finishing(self._go_back())
        return True

    async def _go_back(self) -> None:
        await self._workers.withdraw()
        self._loop.progress = await _restore(self._run, self._workers)
        self._recorder.go_on_from(self._loop.progress)
        self._watch.reread()
        self._tracking.mirror_folder()

    @property
    def _actions(self) -> list[dict[str, Any]]:
        return list(self._run.record().get("actions", ()))

    def _with_action(self, finding: Finding, action: str, said: str, **details: Any) -> list[dict[str, Any]]:
        """Announce what a guard does, and return the run's actions with that one added."""
        step, earlier = self._loop.progress.step, self._actions
        entry = {
            "step": step,
            "rule": finding["id"],
            "evidence": finding["evidence"],
            "action": action,
            "said": said,
        }
        log.warning("[%s] %s", finding["id"], said)
        self._tracking.log_note(step, f"action-{len(earlier) + 1}", f"{finding['id']}: {said}")
        return [*earlier, redact(entry | details)]

    async def _save_model(self) -> None:
        await _save_model(self._workers, self._run.model_folder)
        self._run.update_record(model_step=self._loop.progress.step)
