"""Everything that happens beside the loop: metrics, rollouts, checkpoints, and telling the user."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from rnowflow.data.keys import task_key
from rnowflow.project.load import Project
from rnowflow.rollouts.records import rollout_records
from rnowflow.rollouts.summaries import demonstration_metrics, rollout_metrics
from rnowflow.runs.checkpoints import RECOVERY_KEPT, Progress
from rnowflow.runs.folder import RunFolder
from rnowflow.training.failure_guard import FailureGuard
from rnowflow.training.schedule import Schedule
from rnowflow.training.spacing import CheckpointSpacing
from rnowflow.training.tool_guard import ToolGuard
from rnowflow.training.tracked import RunTracking, shows_rollouts
from rnowflow.types import Batch, Group

log = logging.getLogger(__name__)

_KEPT_FOR_GUARDS = 8
_WARNINGS_PER_KIND = 5
_RECORDED_TOOLS = 100


class Display(Protocol):
    def started(self, run: Path) -> None: ...

    def step(self, metrics: Mapping[str, float], last_step: int) -> None: ...

    def training(self, step: int, last_step: int) -> AbstractContextManager[None]: ...

    def counting(self, label: str, total: int) -> AbstractContextManager[Callable[[], None]]:
        """Yields a function to call as each item is done."""


class Recorder:
    def __init__(
        self,
        project: Project,
        schedule: Schedule,
        run: RunFolder,
        tracking: RunTracking,
        display: Display,
        write_checkpoint: Callable[[Path], Awaitable[None]],
    ) -> None:
        self._config, self._data_file, self._schedule = project.settings.config, project.train.file, schedule
        self._supervised, self._compares_groups = project.supervised, project.settings.algorithm.min_group_size > 1
        self._project, self._tool_guard = project, ToolGuard(project, run)
        self._failure_guard = FailureGuard(self._data_file, run)
        scored = (
            project.held_out.at_most(self._config.data.eval_rows, self._config.seed) if project.held_out else ()
        )
        self._held_out = {task_key(project, entry) for entry in scored}
        self._run, self._tracking, self._display = run, tracking, display
        self._write_checkpoint = write_checkpoint
        self._recorded = self._saved = Progress()
        self._spacing = CheckpointSpacing(project, run)
        self._warnings: dict[str, int] = {}
        self._tools = run.tools()

    def inspect(self, step: int, groups: Sequence[Group]) -> None:
        """Report failed and left-out episodes, and stop the run if its rewards or tools are broken."""
        self._tool_guard.inspect(groups)
        self._failure_guard.inspect(step, groups, last=step >= self._schedule.last_step(self._recorded))
        for group in groups:
            if self._supervised and group.episodes[0].truncated:
                self._warn("cut", f"{self._data_file}:{group.entry.line}: the row is cut at the context window.")

    def record(
        self,
        progress: Progress,
        groups: Sequence[Group],
        batch: Batch,
        learned: Mapping[str, float],
        times: Mapping[str, float],
    ) -> dict[str, float]:
        step, last_step = progress.step, self._schedule.last_step(progress)
        metrics = {
            "step": step,
            "epoch": self._schedule.epochs(progress.rows),
            **learned,
            **(
                demonstration_metrics(groups)
                if self._supervised
                else rollout_metrics(groups, step, with_tools=self._project.has_tools)
            ),
        }
        metrics |= {f"time/{phase}": seconds for phase, seconds in times.items()}
        metrics["tokens/per_second"] = (
            metrics["tokens/trained" if self._supervised else "tokens/sampled"] / times["step"]
        )
        leaked = [task_key(self._project, group.entry) in self._held_out for group in groups]
        if self._held_out:
            metrics["groups/held_out"] = sum(leaked)
        pairs = () if self._supervised else zip(groups, leaked, strict=True)
        records = [rollout_records(group, batch, held_out=is_leaked) for group, is_leaked in pairs]

        self._record_tools(groups)
        self._run.append_step(metrics, (record for some in records for record in some))
        self._recorded = progress
        self._tracking.log_metrics(step, metrics)
        if records and shows_rollouts(step, last_step):
            self._tracking.log_rollouts(step)
        self._display.step(metrics, last_step)
        if self._compares_groups and metrics["groups/no_spread"] == len(groups) and "reward/mean" in metrics:
            self._warn("no_spread", _why_nothing_was_learned(step, metrics))
        return metrics

    async def checkpoint_if_due(self, progress: Progress) -> None:
        step, doctor = progress.step, self._config.doctor
        for_guard = doctor.rollback_on and step % doctor.checkpoint_step == 0
        if self._is_permanent(step) or for_guard or self._spacing.is_due():
            await self.checkpoint(progress)

    def go_on_from(self, progress: Progress) -> None:
        self._recorded = self._saved = progress

    def forget_unsaved(self) -> None:
        """The weights of the steps since the last checkpoint are gone, so nothing may be saved in their name."""
        self._recorded = self._saved

    async def checkpoint(self, progress: Progress) -> None:
        """Does nothing for a step that is saved already, or whose metrics could not be written."""
        if progress == self._recorded != self._saved:
            permanent = self._is_permanent(progress.step)
            kept = _KEPT_FOR_GUARDS if self._config.doctor.rollback_on else RECOVERY_KEPT
            with self._spacing.saving():
                await self._run.checkpoints.save(
                    progress, self._config.seed, self._write_checkpoint, permanent=permanent, kept=kept
                )
            self._saved = progress

    def _record_tools(self, groups: Sequence[Group]) -> None:
        """`download` needs their schemas, and some are known only while the run lasts, as those of MCP are."""
        known = len(self._tools)
        for group in groups:
            entry, schemas = group.entry, group.episodes[0].tools
            if self._supervised:
                schemas = entry.tool_schemas or self._project.tools.schemas(entry.tools)
            for schema in schemas[: _RECORDED_TOOLS - len(self._tools)]:
                self._tools.setdefault(schema["function"]["name"], schema)
        if len(self._tools) > known:
            self._run.save_tools(self._tools)

    def _is_permanent(self, step: int) -> bool:
        return self._config.trainer.save_step > 0 and step % self._config.trainer.save_step == 0

    def _warn(self, kind: str, message: str) -> None:
        """The first few of a kind reach the terminal, and all of them the log."""
        self._warnings[kind] = count = self._warnings.get(kind, 0) + 1
        limit = 1 if kind == "no_spread" else _WARNINGS_PER_KIND
        more = "\nMore of this kind go to run.log only." if count == limit > 1 else ""
        log.log(logging.WARNING if count <= limit else logging.DEBUG, "%s%s", message, more)


def _why_nothing_was_learned(step: int, metrics: Mapping[str, float]) -> str:
    if metrics["episodes/failed"] > metrics["episodes/total"] / 2:
        advice = "Most episodes failed: see the traceback above."
    elif metrics["reward/mean"] >= 1:
        advice = "The model may have mastered these prompts."
    elif metrics.get("tools/calls") == 0:
        advice = "The model called no tool. If it never does, warm it up with SFT, or use a larger model."
    elif metrics["episodes/truncated"] == metrics["episodes/total"]:
        advice = "Every answer was cut off: raise rollout.max_tokens."
    else:
        advice = "If this goes on, give partial credit, add easier prompts or raise data.group_size."
    return (
        f"Step {step} learned nothing from its rewards: within each group all were equal "
        f"(mean {metrics['reward/mean']:.2f}). {advice}"
    )
