"""Chooses the engine, the context and the arrangement of a run's workers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch

from rnowflow.config.implied import FALLBACK_ENGINE
from rnowflow.config.validate import Settings
from rnowflow.errors import Refused
from rnowflow.interfaces import GIB, ChatFormat, ModelSize, StandaloneEngine
from rnowflow.project.load import Project
from rnowflow.runtime.choice import choose_runtime
from rnowflow.runtime.planning import arrangements
from rnowflow.runtime.planning.accounting import Job, Ledger, can_offload
from rnowflow.runtime.planning.gpus import Gpus
from rnowflow.runtime.planning.plan import Plan
from rnowflow.runtime.planning.sizes import measure_model
from rnowflow.runtime.planning.workload import RowLengths, measure_rows, workload_of

WINDOWS = (24576, 16384, 12288, 8192, 6144, 4096, 3072, 2048, 1024)
SHORTEST_CHOSEN_WINDOW = 4096
ROOM_TO_REPLY = 512
_CACHE_WORTH_OFFLOADING = 4 * GIB
_AMPLE_SEQUENCES, _AMPLE_LENGTH = 32, 4096  # a cache that holds this much keeps a GPU busy


class Planner:
    """Plans one project on any GPUs. It measures each model once."""

    def __init__(
        self, project: Project, chat: ChatFormat | None = None, *, training: bool = True, with_teacher: bool = True
    ) -> None:
        """Without the chat format, the rows' lengths are estimated and the model is taken to think."""
        self.project, self._chat, self._training = project, chat, training
        self._has_teacher = with_teacher and "teacher" in project.settings.algorithm.needs
        self._sizes: dict[object, ModelSize] = {}
        self._fallbacks: dict[tuple[str, ...], Settings | None] = {}

    def plan(self, gpus: Gpus, settings: Settings | None = None) -> Plan:
        """The best plan that fits, or else the one that comes closest.

        A whole context matters more than the engine. So the fallback engine is tried before a shorter window.
        """
        settings = settings or self.project.settings
        closest: list[Plan] = []
        refusals: list[Refused] = []
        for window in self._windows(settings):
            plans = []
            for engine in self._engines(settings):
                chosen = engine.updated("rollout", max_context_window=window)
                try:
                    plan = self.best(chosen, gpus)
                except Refused as refusal:
                    refusals.append(refusal)
                    continue
                plans.append(replace(plan, settings=replace(plan.settings, unplanned=chosen)))
                if plan.fits and not _is_cramped(plan):
                    return plans[-1]
            if cramped := next((plan for plan in plans if plan.fits), None):
                return cramped
            closest = closest or plans
        if not closest:
            raise refusals[0]
        return min(closest, key=_distance)

    def policy_size(self, settings: Settings, *, bfloat16: bool) -> ModelSize:
        model, dtype = settings.config.model, _dtype(settings, bfloat16)
        if (key := (dtype, model.tuning, model.qlora_rank)) not in self._sizes:
            self._sizes[key] = measure_model(settings, self.project.model, dtype, training=self._training)
        return self._sizes[key]

    def _teacher_size(self, settings: Settings, *, bfloat16: bool) -> ModelSize | None:
        if not (self._has_teacher and self.project.teacher):
            return None
        if (dtype := _dtype(settings, bfloat16)) not in self._sizes:
            self._sizes[dtype] = measure_model(settings, self.project.teacher, dtype, training=False)
        return self._sizes[dtype]

    def best(self, settings: Settings, gpus: Gpus) -> Plan:
        """Take the first division that fits, with the least tensor parallelism whose cache is ample."""
        job, closest = self._job(settings, gpus), []
        for division in self._divisions(settings, job):
            plans = [Ledger(job, arrangement).plan() for arrangement in self._with_offloading(division, job)]
            if fitting := [plan for plan in plans if plan.fits]:
                return next(filter(_is_ample, fitting), max(fitting, key=lambda plan: plan.cache_tokens))
            closest += plans
        if not closest:
            if self._uses_ray(settings, gpus):
                arrangements.laid_out(settings, gpus)  # it may have a more exact reason
            cause = f"the workers that the config asks for can't be placed on {gpus}"
            fix = "remove tensor_parallel and the replicas under runtime, or choose numbers that divide the GPUs"
            raise Refused(cause, f"{fix} and the model's {job.policy.config.num_attention_heads} attention heads")
        return min(closest, key=_distance)

    def _job(self, settings: Settings, gpus: Gpus) -> Job:
        config, policy = settings.config, self.policy_size(settings, bfloat16=gpus.bfloat16)
        if config.model.tuning == "qlora" and policy.quantization:
            raise Refused(
                f"{self.project.model.base} is stored in {policy.quantization} already", "use model.tuning=lora"
            )
        if config.samples and isinstance(settings.engine, StandaloneEngine):
            settings.engine.check_model(policy)
        limit = getattr(policy.config, "max_position_embeddings", None)
        workload = workload_of(config, self.rows, self.thinks, limit)
        if not self._training and not isinstance(settings.engine, StandaloneEngine):
            # Its cache grows as it is needed and no learner follows, so the worst case need not fit.
            known = self.rows.longest + (config.rollout.turn_tokens(self.thinks) or ROOM_TO_REPLY) * config.samples
            prompt, context = min(workload.prompt, self.rows.longest), min(workload.context, known)
            workload = replace(workload, prompt=prompt, context=context)
        return Job(
            gpus=gpus,
            policy=policy,
            teacher=self._teacher_size(settings, bfloat16=gpus.bfloat16),
            workload=workload,
            window=min(filter(None, (config.rollout.max_context_window, limit))),
            training=self._training,
        )

    def _divisions(self, settings: Settings, job: Job) -> Iterator[list[arrangements.Arrangement]]:
        if self._uses_ray(settings, job.gpus):
            return arrangements.on_ray(settings, job.gpus, job.policy, job.teacher)
        return arrangements.in_this_process(settings, job.gpus, job.policy, job.teacher, training=self._training)

    def _uses_ray(self, settings: Settings, gpus: Gpus) -> bool:
        return self._training and choose_runtime(settings, gpus.count)[0] == "ray"

    def _with_offloading(
        self, division: list[arrangements.Arrangement], job: Job
    ) -> Iterator[arrangements.Arrangement]:
        """Offloading costs a copy of the model each step, so all arrangements are tried without it first."""
        for offloads in (False, True):
            for arrangement in division:
                possible = not offloads or (arrangement.takes_turns and can_offload(arrangement.settings, job))
                if possible and arrangement.settings.config.runtime.offload in (None, offloads):
                    yield replace(arrangement, offloads=offloads)

    def _engines(self, settings: Settings) -> Iterator[Settings]:
        yield settings
        if "rollout.engine" in settings.left_open and settings.config.rollout.engine != FALLBACK_ENGINE:
            if (arguments := tuple(settings.composed.arguments)) not in self._fallbacks:
                self._fallbacks[arguments] = _with_fallback_engine(settings)  # composing is slow
            if fallback := self._fallbacks[arguments]:
                yield fallback

    def _windows(self, settings: Settings) -> list[int]:
        """A default window is shortened for training, but never so far that it cuts a row or a set limit."""
        rollout = settings.config.rollout
        if not self._training or "rollout.max_context_window" not in settings.left_open:
            return [rollout.max_context_window]
        reply = (rollout.turn_tokens(self.thinks) or ROOM_TO_REPLY) * settings.config.samples
        row = 0 if settings.config.dataset_type == "midtrain" else self.rows.longest
        shortest = max(SHORTEST_CHOSEN_WINDOW, row + reply)
        needed = workload_of(settings.config, self.rows, self.thinks, None).context
        return [rollout.max_context_window, *(window for window in WINDOWS if shortest <= window < needed)]

    @cached_property
    def rows(self) -> RowLengths:
        return measure_rows(self.project, self._chat)

    @property
    def thinks(self) -> bool:
        return self._chat is None or self._chat.thinks


def _with_fallback_engine(settings: Settings) -> Settings | None:
    """None if a key asks for something that only the usual engine can do."""
    try:
        fallback = settings.overridden(f"rollout={FALLBACK_ENGINE}")
    except Refused:
        return None
    return fallback if fallback.notices.dropped == settings.notices.dropped else None


def _dtype(settings: Settings, bfloat16: bool) -> torch.dtype:
    name = settings.config.model.dtype
    return torch.bfloat16 if name == "bfloat16" or (name == "auto" and bfloat16) else torch.float32


def _is_ample(plan: Plan) -> bool:
    workload = plan.workload
    sequences = min(_AMPLE_SEQUENCES, workload.groups * workload.group_size / max(1, plan.samplers))
    return not plan.samplers or plan.cache_tokens >= sequences * min(_AMPLE_LENGTH, workload.context)


def _is_cramped(plan: Plan) -> bool:
    """Whether it copies two models each step for so small a cache that the fallback engine does better."""
    allocation = plan.settings.allocation
    return plan.offloads and allocation is not None and allocation.sampler.cache < _CACHE_WORTH_OFFLOADING


def _distance(plan: Plan) -> tuple[int, int]:
    """How far a plan is from fitting. One that only lacks something else is closer than any that is too large."""
    return max(0, plan.peak - plan.gpus.usable), plan.host_bytes
