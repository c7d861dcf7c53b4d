"""Decides how many workers of each kind a run has, and what each may use. It doesn't import Ray."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rnowflow.config.schema import ColocatableRole, Role, Runtime
from rnowflow.config.validate import Settings
from rnowflow.errors import Refused
from rnowflow.interfaces import Sharing, StandaloneEngine

Resources = Mapping[str, float]

_NAMES = {"learner": "learner", "sampler": "sampler", "teacher": "teacher", "rollouts": "rollout worker"}
_MINIMAL_BUNDLE = {"memory": float(2**27)}  # a bundle can't be empty
_MAX_THREADS_PER_GPU = 8


@dataclass(frozen=True)
class Hardware:
    """The resources of each node of a cluster."""

    nodes: Sequence[Resources]

    def largest(self, resource: str) -> int:
        return int(max(node.get(resource, 0) for node in self.nodes))

    def total(self, resource: str) -> float:
        return sum(node.get(resource, 0) for node in self.nodes)


@dataclass(frozen=True)
class WorkerSlot:
    """The bundle, GPUs and threads of one actor."""

    role: str
    index: int
    bundle: int
    threads: int
    gpus: range = range(0)
    """Indices into the GPUs of its bundle."""
    sharing: Sharing = "alone"

    def __str__(self) -> str:
        return f"{_NAMES[self.role]} {self.index}"


@dataclass
class Layout:
    """The placement of a run's actors. A bundle must fit on one node, and colocated slots share a bundle."""

    on_gpus: bool
    bundles: list[dict[str, float]] = field(default_factory=list)
    slots: list[WorkerSlot] = field(default_factory=list)
    eval_sampler: WorkerSlot | None = None
    """The slot for the sampler that a supervised run starts for its evals."""

    def slots_of(self, role: str) -> list[WorkerSlot]:
        return [slot for slot in self.slots if slot.role == role]

    @property
    def demand(self) -> dict[str, float]:
        names = {name for bundle in self.bundles for name in bundle} - _MINIMAL_BUNDLE.keys()
        return {name: sum(bundle.get(name, 0) for bundle in self.bundles) for name in sorted(names)}

    def runs_that_fit(self, hardware: Hardware) -> int:
        """Return how many runs with this layout the cluster can hold at once."""
        shares = (hardware.total(name) / amount for name, amount in self.demand.items())
        return math.floor(min(shares, default=1) + 1e-6)

    def __str__(self) -> str:
        counts = Counter((slot.role, slot.sharing != "alone" and slot.role != "learner") for slot in self.slots)
        devices = "GPUs" if self.on_gpus else "cores"
        roles = ", ".join(
            f"{count} {_NAMES[role]}{'s' * (count > 1)}" + f" on the learners' {devices}" * shared
            for (role, shared), count in counts.items()
        )
        return f"{roles}; {format_resources(self.demand)} in all"


def format_resources(resources: Resources) -> str:
    amounts = [f"{amount:g} {name}" for name, amount in resources.items() if name not in _MINIMAL_BUNDLE]
    return ", ".join(amounts) or "a node"


@dataclass
class _Pool:
    """The samplers or the teachers, which have their own devices or are colocated with the learner."""

    name: str
    role: ColocatableRole
    gpus: int
    """The GPUs of one replica."""
    sharing: Sharing
    replicas: int = 0

    @property
    def colocated(self) -> bool:
        return self.sharing != "alone"


def plan(settings: Settings, hardware: Hardware) -> Layout:
    """Return the layout of a run. By default it takes as many devices as the largest node has."""
    config, runtime = settings.config, settings.config.runtime
    gpus = 0 if runtime.device == "cpu" else runtime.gpus or hardware.largest("GPU")
    if runtime.device == "cuda" and not gpus:
        fix = "if its nodes start on demand, set runtime.gpus"
        raise Refused("runtime.device is cuda, but Ray has no GPU", fix)
    pools = list(_pools(settings, gpus))
    layout = _on_gpus(runtime, pools, gpus, hardware) if gpus else _on_cpus(runtime, pools, hardware)
    if config.samples:
        for index in range(runtime.rollouts.replicas or 1):
            layout.slots.append(WorkerSlot("rollouts", index, _add_bundle(layout, runtime.rollouts), 1))
    first = layout.slots[0]
    layout.eval_sampler = WorkerSlot("sampler", 0, first.bundle, first.threads, first.gpus, "at_once")
    return layout


def _pools(settings: Settings, gpus: int) -> Iterator[_Pool]:
    config, runtime, engine = settings.config, settings.config.runtime, settings.engine
    if not config.samples:
        return
    sampler_gpus = engine.gpus if isinstance(engine, StandaloneEngine) else 1
    is_async = config.rollout.max_staleness > 0
    sharing: Sharing = "alone"
    if _is_colocated(runtime.sampler, default=not is_async or 0 < gpus <= sampler_gpus):
        sharing = "at_once" if is_async else "in_turn"
    yield _Pool("sampler", runtime.sampler, sampler_gpus, sharing)
    if "teacher" in settings.algorithm.needs:
        sharing = "at_once" if _is_colocated(runtime.teacher, default=True) else "alone"
        yield _Pool("teacher", runtime.teacher, config.teacher.tensor_parallel or 1, sharing)


def _is_colocated(role: ColocatableRole, *, default: bool) -> bool:
    has_resources = bool(role.cpus or role.resources)
    if role.shared and has_resources:
        cause = "a worker that shares the learners' devices can't have cpus or resources"
        raise Refused(cause, "remove either `shared`, or its `cpus` and `resources`")
    return default and not has_resources if role.shared is None else role.shared


def _on_gpus(runtime: Runtime, pools: Sequence[_Pool], gpus: int, hardware: Hardware) -> Layout:
    """Set aside the GPUs of the pools that have their own, and give each of the rest to a learner rank."""
    layout = Layout(on_gpus=True)
    cores = hardware.largest("CPU") // max(1, hardware.largest("GPU"))
    threads = runtime.threads or max(1, min(_MAX_THREADS_PER_GPU, cores))
    # A learner bundle holds whole replicas of each colocated pool, so that no replica spans two nodes.
    bundle_gpus = math.lcm(*(pool.gpus for pool in pools if pool.colocated))

    for pool in reversed(pools):  # teachers first: samplers take half of what they leave
        if not pool.colocated:
            available = gpus - (runtime.learner.replicas or gpus // 2)
            default_replicas = max(1, available // pool.gpus) if pool.name == "sampler" else 1
            pool.replicas = pool.role.replicas or default_replicas
            gpus -= pool.replicas * pool.gpus
    learners = runtime.learner.replicas or max(bundle_gpus, gpus - gpus % bundle_gpus)
    if learners % bundle_gpus:
        cause = f"{learners} learners can't share their GPUs with a model that is spread over {bundle_gpus}"
        raise Refused(cause, f"make runtime.learner.replicas a multiple of {bundle_gpus}")
    sharing: Sharing = "in_turn" if any(pool.colocated for pool in pools) else "alone"
    for rank in range(learners):
        bundle, gpu = divmod(rank, bundle_gpus)
        if gpu == 0:
            _add_bundle(layout, runtime.learner, gpus=bundle_gpus, times=bundle_gpus)
        slot_threads = _threads(runtime.learner, threads)
        layout.slots.append(WorkerSlot("learner", rank, bundle, slot_threads, range(gpu, gpu + 1), sharing))

    for pool in pools:
        if pool.colocated:
            pool.replicas = pool.role.replicas or learners // pool.gpus
            if pool.replicas * pool.gpus > learners:
                cause = f"{pool.replicas} {pool.name}s need more GPUs than the learners' {learners}"
                fix = f"lower runtime.{pool.name}.replicas, or set runtime.{pool.name}.shared=false"
                raise Refused(cause, fix)
        for index in range(pool.replicas):
            if pool.colocated:
                bundle, first = divmod(index * pool.gpus, bundle_gpus)
            else:
                bundle, first = _add_bundle(layout, pool.role, gpus=pool.gpus), 0
            indices, slot_threads = range(first, first + pool.gpus), _threads(pool.role, threads)
            layout.slots.append(WorkerSlot(pool.name, index, bundle, slot_threads, indices, pool.sharing))
    return layout


def _on_cpus(runtime: Runtime, pools: Sequence[_Pool], hardware: Hardware) -> Layout:
    """Divide the CPU cores. Workers that compute at once get separate ones, since sharing is far slower."""
    layout = Layout(on_gpus=False)
    owners: dict[str, Role] = {"learner": runtime.learner}
    owners |= {pool.name: pool.role for pool in pools if not pool.colocated}
    claimed = sum((role.cpus or 0) * (role.replicas or 1) for role in (*owners.values(), runtime.rollouts))
    unclaimed = max(0.1, (runtime.threads or hardware.largest("CPU")) - claimed)
    for name, role in owners.items():
        replicas = role.replicas or 1
        cpus = role.cpus or _round_cpus(unclaimed / sum(not owner.cpus for owner in owners.values()) / replicas)
        for index in range(replicas):
            layout.slots.append(WorkerSlot(name, index, _add_bundle(layout, role, cpus=cpus), max(1, int(cpus))))

    learners = layout.slots_of("learner")
    for pool in (pool for pool in pools if pool.colocated):
        replicas = pool.role.replicas or 1
        threads = min(learners[0].threads, max(1, len(learners) * learners[0].threads // replicas))
        layout.slots += [
            WorkerSlot(pool.name, index, learners[index % len(learners)].bundle, threads, sharing=pool.sharing)
            for index in range(replicas)
        ]
    return layout


def _add_bundle(layout: Layout, role: Role, *, cpus: float = 0, gpus: int = 0, times: int = 1) -> int:
    """Add a bundle with `times` replicas of a role's resources, and return its index."""
    per_replica = {"CPU": role.cpus or cpus, **(role.resources or {})}
    wanted = _MINIMAL_BUNDLE | {"GPU": gpus} | {name: amount * times for name, amount in per_replica.items()}
    layout.bundles.append({name: amount for name, amount in wanted.items() if amount})
    return len(layout.bundles) - 1


def _threads(role: Role, default: int) -> int:
    return max(1, int(role.cpus)) if role.cpus else default


def _round_cpus(cores: float) -> float:
    """Round down to an amount that Ray accepts: a whole number, or a fraction below 1."""
    return math.floor(cores) if cores >= 1 else max(0.01, math.floor(100 * cores) / 100)
