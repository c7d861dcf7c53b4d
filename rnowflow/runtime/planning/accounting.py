"""Adds up one arrangement of workers, and divides what is left between the sampler's cache and activations."""

import math
from dataclasses import dataclass, replace

from rnowflow.config.validate import Allocation, Settings
from rnowflow.interfaces import GIB, Budget, Footprint, ModelSize, StandaloneEngine, Workload
from rnowflow.learner.capacity import GPU_SHARE
from rnowflow.runtime.planning.arrangements import Arrangement
from rnowflow.runtime.planning.gpus import Gpus
from rnowflow.runtime.planning.plan import GpuGroup, Plan, Tenant
from rnowflow.runtime.planning.usage import PROCESS_BYTES, LearnerMemory, Usage, teacher_usage

_RESIDENT_CACHE_SHARE = 1 / 3  # of the free memory, for a cache that stays while the learner works


@dataclass(frozen=True, kw_only=True)
class Job:
    """What has to fit, however it is arranged."""

    gpus: Gpus
    policy: ModelSize
    teacher: ModelSize | None
    workload: Workload
    window: int
    """The longest sequence that the config and the model allow."""
    training: bool


class Ledger:
    """The memory of one job in one arrangement."""

    def __init__(self, job: Job, arrangement: Arrangement) -> None:
        self._job, self._arrangement, self._settings = job, arrangement, arrangement.settings
        config, needs = self._settings.config, self._settings.algorithm.needs
        self._learner = LearnerMemory(
            size=job.policy,
            workload=job.workload,
            tuning=config.model.tuning,
            ranks=arrangement.gpus_of("learner") or 1,
            reference=job.training and "reference" in needs,
            critic=job.training and "critic" in needs,
        )
        self._sampler = self._settings.engine.footprint(job.policy, job.workload, job.gpus.memory)
        self._teacher_engine = self._settings.teacher_engine(alone=frozenset({"teacher"}) in arrangement.roles)
        self._overlaps = job.training and config.rollout.max_staleness > 0
        self._sleeps = job.training and self._sampler.asleep is not None and arrangement.takes_turns

    def plan(self) -> Plan:
        job, arrangement, sampler = self._job, self._arrangement, self._sampler
        cache, teacher = self._cache(), self._served_teacher()
        cache_tokens = cache // sampler.cache_per_token if arrangement.samplers else 0
        groups = [self._filled(roles, count, cache) for roles, count in arrangement.roles.items()]
        # An engine is started for more than the rows need, if its cache allows, since `chat` has no rows.
        context = max(job.workload.context, min(job.window, cache_tokens // 2))
        allocation = Allocation(
            context=context,
            offloads=arrangement.offloads,
            sampler=self._budget(sampler, cache),
            teacher=self._budget(teacher, teacher.smallest_cache) if teacher else None,
            teacher_context=self._teacher_workload().context,
        )
        host = self._host_bytes()
        return Plan(
            settings=replace(self._settings, allocation=allocation),
            gpus=job.gpus,
            workload=job.workload,
            groups=groups,
            samplers=arrangement.samplers,
            cache_tokens=cache_tokens,
            offloads=arrangement.offloads,
            host_bytes=host,
            obstacle=self._obstacle(cache_tokens, host),
        )

    def _cache(self) -> int:
        """The sampler gets what its fullest GPU has left. A cache that never sleeps leaves the learner most."""
        sampler, usable = self._sampler, self._job.gpus.usable
        if sampler.fixed_cache is not None:
            return max(0, sampler.fixed_cache)
        rooms = []
        for roles in (roles for roles in self._arrangement.roles if "sampler" in roles):
            group = self._group(roles, 1, 0, self._learner.fewest_activations)
            room = usable - (group.sampling if self._sleeps else group.peak)
            competes = "learner" in roles and self._job.training and not self._sleeps
            rooms.append(int(_RESIDENT_CACHE_SHARE * room) if competes else room)
        return max(sampler.smallest_cache, min(rooms, default=0))

    def _filled(self, roles: frozenset[str], count: int, cache: int) -> GpuGroup:
        """The learner sizes its micro-batches from what is free, up to their usual size."""
        fewest, usual = self._learner.fewest_activations, self._learner.usual_activations
        room = self._job.gpus.usable - self._group(roles, count, cache, 0).training
        return self._group(roles, count, cache, max(min(fewest, usual), min(usual, int(GPU_SHARE * room))))

    def _group(self, roles: frozenset[str], count: int, cache: int, activations: int) -> GpuGroup:
        tenants = {}
        if "learner" in roles:
            tenants["learner"] = self._learner_tenant(activations)
        if "sampler" in roles:
            tenants["sampler"] = self._sampler_tenant(cache, beside_learner="learner" in roles)
        if "teacher" in roles:
            tenants["teacher"] = self._teacher_tenant()
        if self._arrangement.in_one_process:  # they share one CUDA context
            for role in list(tenants)[1:]:
                phases = tenants[role].sampling, tenants[role].training
                tenants[role] = Tenant(*(replace(usage, overhead=0) for usage in phases))
        return GpuGroup(count, tenants)

    def _learner_tenant(self, activations: int) -> Tenant:
        working, resting = self._learner.working(activations), self._learner.at_rest()
        if self._arrangement.offloads:
            resting = replace(resting, weights=resting.weights - self._learner.frozen_bytes)
        trains = self._job.training or not self._arrangement.samplers
        return Tenant(working if self._overlaps else resting, working if trains else resting)

    def _sampler_tenant(self, cache: int, *, beside_learner: bool) -> Tenant:
        footprint, policy, workload = self._sampler, self._job.policy, self._job.workload
        weights = footprint.weights
        runs_the_learners_model = self._arrangement.in_one_process and beside_learner and not self._standalone
        if runs_the_learners_model:  # it copies only what is trained
            weights = policy.itemsize * max(policy.adapter_parameters, policy.trained_parameters)
        elif self._settings.config.model.tuning == "qlora":
            weights += self._learner.frozen_bytes - policy.weight_bytes
        if not footprint.preallocates:
            in_step = math.ceil(workload.step_tokens(shared=policy.shares_prefixes) / self._arrangement.samplers)
            cache = min(cache, max(footprint.smallest_cache, 2 * in_step * footprint.cache_per_token))
        awake = Usage(weights=weights, activations=footprint.working, cache=cache, overhead=PROCESS_BYTES)
        if self._sleeps:
            return Tenant(awake, Usage(activations=footprint.asleep or 0, overhead=PROCESS_BYTES))
        lends_working_memory = runs_the_learners_model and not self._overlaps
        return Tenant(awake, replace(awake, activations=0) if lends_working_memory else awake)

    def _teacher_tenant(self) -> Tenant:
        """A teacher never sleeps, since it also reads the held-out episodes while they are sampled."""
        assert self._job.teacher is not None
        if served := self._served_teacher():
            usage = Usage(
                weights=served.weights,
                activations=served.working,
                cache=served.smallest_cache,
                overhead=PROCESS_BYTES,
            )
        else:
            usage = teacher_usage(self._job.teacher, self._job.workload)
        return Tenant(usage, usage)

    def _served_teacher(self) -> Footprint | None:
        if self._job.teacher is None or self._teacher_engine is None:
            return None
        return self._teacher_engine.footprint(self._job.teacher, self._teacher_workload(), self._job.gpus.memory)

    def _teacher_workload(self) -> Workload:
        """Another tokenizer may take more tokens for the same text."""
        limit = getattr(self._job.teacher and self._job.teacher.config, "max_position_embeddings", None)
        tokens = min(filter(None, (2 * self._job.workload.context, limit)))
        return replace(self._job.workload, prompt=tokens, context=tokens, scores=True)

    def _budget(self, footprint: Footprint, cache: int) -> Budget:
        return Budget(cache=cache, share=(footprint.weights + footprint.working + cache) / self._job.gpus.memory)

    def _host_bytes(self) -> int:
        gpus, arrangement, policy = self._job.gpus, self._arrangement, self._job.policy
        on_node = {role: min(gpus.per_node, arrangement.gpus_of(role)) for role in ("learner", "sampler")}
        parked = self._sleeps * on_node["sampler"] * self._sampler.weights
        parked += arrangement.offloads * on_node["learner"] * self._learner.frozen_bytes
        if arrangement.samplers and not arrangement.in_one_process and not policy.adapter_parameters:
            parked += 2 * policy.trained_parameters * policy.itemsize  # rank 0's copy, and the object store's
        return parked

    def _obstacle(self, cache_tokens: int, host: int) -> str | None:
        job, sampler = self._job, self._sampler
        if self._arrangement.samplers and sampler.fixed_cache is not None and cache_tokens < job.workload.context:
            return (
                f"the sampler's settings leave it a cache of {cache_tokens:,} tokens, and a sequence may have "
                f"{job.workload.context:,}"
            )
        if host > job.gpus.usable_on_host:
            return (
                f"{host / GIB:.0f} GiB of weights would rest in a host's memory, of which "
                f"{job.gpus.usable_on_host / GIB:.0f} can be used"
            )
        return None

    @property
    def _standalone(self) -> bool:
        return isinstance(self._settings.engine, StandaloneEngine)


def can_offload(settings: Settings, job: Job) -> bool:
    """Only frozen weights are offloaded, and only for a sampler that gives the memory back."""
    config = settings.config
    sleeps = settings.engine.footprint(job.policy, job.workload, job.gpus.memory).asleep is not None
    return job.training and sleeps and config.samples and config.model.tuning == "lora"
