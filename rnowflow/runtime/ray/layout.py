"""Decides how many workers of each kind a run has, and what each may use. It knows nothing of Ray's API."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rnowflow.config.schema import GuestRole, Role
from rnowflow.config.validate import Settings
from rnowflow.errors import Refused
from rnowflow.interfaces import Sharing, StandaloneEngine

Resources = Mapping[str, float]

_NAMES = {"learner": "learner", "sampler": "sampler", "teacher": "teacher", "rollouts": "rollout worker"}
_LEAST = {"memory": float(2**27)}  # a bundle can't be empty
_THREADS_A_GPU = 8


@dataclass(frozen=True)
class Hardware:
    nodes: Sequence[Resources]

    def largest(self, resource: str) -> int:
        return int(max(node.get(resource, 0) for node in self.nodes))

    def total(self, resource: str) -> float:
        return sum(node.get(resource, 0) for node in self.nodes)


@dataclass(frozen=True)
class WorkerSlot:
    """One worker's place."""

    role: str
    index: int
    bundle: int
    threads: int
    gpus: range = range(0)
    """Which of its bundle's."""
    sharing: Sharing = "alone"

    def __str__(self) -> str:
        return f"{_NAMES[self.role]} {self.index}"


@dataclass
class Layout:
    """A bundle is what one node must hold. Seats that share devices have the same one."""

    on_gpus: bool
    bundles: list[dict[str, float]] = field(default_factory=list)
    seats: list[WorkerSlot] = field(default_factory=list)
    spare_sampler: WorkerSlot | None = None
    """For the evals of a run that samples nothing."""

    def of(self, role: str) -> list[WorkerSlot]:
        return [seat for seat in self.seats if seat.role == role]

    @property
    def demand(self) -> dict[str, float]:
        names = {name for bundle in self.bundles for name in bundle} - _LEAST.keys()
        return {name: sum(bundle.get(name, 0) for bundle in self.bundles) for name in sorted(names)}

    def runs_that_fit(self, hardware: Hardware) -> int:
        shares = (hardware.total(name) / amount for name, amount in self.demand.items())
        return math.floor(min(shares, default=1) + 1e-6)

    def __str__(self) -> str:
        counts = Counter((seat.role, seat.sharing != "alone" and seat.role != "learner") for seat in self.seats)
        devices = "GPUs" if self.on_gpus else "cores"
        roles = ", ".join(
            f"{count} {_NAMES[role]}{'s' * (count > 1)}" + f" on the learners' {devices}" * shared
            for (role, shared), count in counts.items()
        )
        return f"{roles}; {described(self.demand)} in all"


def described(resources: Resources) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items() if name not in _LEAST) or "a node"


@dataclass
class _Guest:
    """Samplers or teachers, which have devices of their own or run on the learners'."""

    name: str
    role: GuestRole
    size: int
    """GPUs in a replica."""
    shared: bool
    sharing: Sharing
    replicas: int = 0


def plan(settings: Settings, hardware: Hardware) -> Layout:
    """Unless told otherwise, a run takes the largest node."""
    config, runtime = settings.config, settings.config.runtime
    gpus = 0 if runtime.device == "cpu" else runtime.gpus or hardware.largest("GPU")
    if runtime.device == "cuda" and not gpus:
        raise Refused(
            "runtime.device is cuda, but Ray has no GPU", "if its nodes start on demand, set runtime.gpus"
        )
    guests = list(_guests(settings, gpus))
    layout = _on_gpus(settings, guests, gpus, hardware) if gpus else _on_cores(settings, guests, hardware)
    if config.samples:
        for index in range(runtime.rollouts.replicas or 1):
            layout.seats.append(WorkerSlot("rollouts", index, _add_bundle(layout, runtime.rollouts), 1))
    first = layout.seats[0]
    layout.spare_sampler = WorkerSlot("sampler", 0, first.bundle, first.threads, first.gpus, "at_once")
    return layout


def _guests(settings: Settings, gpus: int) -> Iterator[_Guest]:
    config, runtime, engine = settings.config, settings.config.runtime, settings.engine
    if not config.samples:
        return
    size = engine.gpus if isinstance(engine, StandaloneEngine) else 1
    overlaps = config.rollout.max_staleness > 0
    shared = _shares(runtime.sampler, not overlaps or 0 < gpus <= size)
    yield _Guest(
        "sampler", runtime.sampler, size, shared, "alone" if not shared else "at_once" if overlaps else "in_turn"
    )
    if "teacher" in settings.algorithm.needs:
        shared = _shares(runtime.teacher, True)
        yield _Guest(
            "teacher",
            runtime.teacher,
            config.teacher.tensor_parallel or 1,
            shared,
            "at_once" if shared else "alone",
        )


def _shares(role: GuestRole, usually: bool) -> bool:
    has_own = bool(role.cpus or role.resources)
    if role.shared and has_own:
        raise Refused(
            "a worker that shares the learners' devices can't have cpus or resources", "remove one of them"
        )
    return usually and not has_own if role.shared is None else role.shared


def _on_gpus(settings: Settings, guests: Sequence[_Guest], gpus: int, hardware: Hardware) -> Layout:
    runtime, layout = settings.config.runtime, Layout(on_gpus=True)
    cores = hardware.largest("CPU") // max(1, hardware.largest("GPU"))
    threads = runtime.threads or max(1, min(_THREADS_A_GPU, cores))
    width = math.lcm(*(guest.size for guest in guests if guest.shared))

    for guest in reversed(guests):  # teachers first: samplers take half of what they leave
        if not guest.shared:
            room = gpus - (runtime.learner.replicas or gpus // 2)
            guest.replicas = guest.role.replicas or (max(1, room // guest.size) if guest.name == "sampler" else 1)
            gpus -= guest.replicas * guest.size
    learners = runtime.learner.replicas or max(width, gpus - gpus % width)
    if learners % width:
        cause = f"{learners} learners can't share their GPUs with a model that is spread over {width}"
        raise Refused(cause, f"make runtime.learner.replicas a multiple of {width}")
    hosting: Sharing = "in_turn" if any(guest.shared for guest in guests) else "alone"
    for rank in range(learners):
        if rank % width == 0:
            _add_bundle(layout, runtime.learner, gpus=width, times=width)
        own = range(rank % width, rank % width + 1)
        layout.seats.append(
            WorkerSlot("learner", rank, rank // width, _threads(runtime.learner, threads), own, hosting)
        )

    for guest in guests:
        if guest.shared:
            guest.replicas = guest.role.replicas or learners // guest.size
            if guest.replicas * guest.size > learners:
                cause = f"{guest.replicas} {guest.name}s need more GPUs than the learners' {learners}"
                raise Refused(
                    cause, f"lower runtime.{guest.name}.replicas, or set runtime.{guest.name}.shared=false"
                )
        for index in range(guest.replicas):
            bundle, first = (
                divmod(index * guest.size, width)
                if guest.shared
                else (_add_bundle(layout, guest.role, gpus=guest.size), 0)
            )
            own = range(first, first + guest.size)
            layout.seats.append(
                WorkerSlot(guest.name, index, bundle, _threads(guest.role, threads), own, guest.sharing)
            )
    return layout


def _on_cores(settings: Settings, guests: Sequence[_Guest], hardware: Hardware) -> Layout:
    """Workers that compute at the same time must not have the same cores: that slows both several times over."""
    runtime, layout = settings.config.runtime, Layout(on_gpus=False)
    owners: dict[str, Role] = {"learner": runtime.learner} | {
        one.name: one.role for one in guests if not one.shared
    }
    claimed = sum((role.cpus or 0) * (role.replicas or 1) for role in (*owners.values(), runtime.rollouts))
    unclaimed = max(0.1, (runtime.threads or hardware.largest("CPU")) - claimed)
    for name, role in owners.items():
        replicas = role.replicas or 1
        each = role.cpus or _requestable(unclaimed / sum(not one.cpus for one in owners.values()) / replicas)
        for index in range(replicas):
            layout.seats.append(WorkerSlot(name, index, _add_bundle(layout, role, cpus=each), max(1, int(each))))

    learners = layout.of("learner")
    for guest in (guest for guest in guests if guest.shared):
        replicas = guest.role.replicas or 1
        threads = min(learners[0].threads, max(1, len(learners) * learners[0].threads // replicas))
        layout.seats += [
            WorkerSlot(guest.name, index, learners[index % len(learners)].bundle, threads, sharing=guest.sharing)
            for index in range(replicas)
        ]
    return layout


def _add_bundle(layout: Layout, role: Role, *, cpus: float = 0, gpus: int = 0, times: int = 1) -> int:
    own = {"CPU": role.cpus or cpus, **(role.resources or {})}
    wanted = _LEAST | {"GPU": gpus} | {name: amount * times for name, amount in own.items()}
    layout.bundles.append({name: amount for name, amount in wanted.items() if amount})
    return len(layout.bundles) - 1


def _threads(role: Role, usual: int) -> int:
    return max(1, int(role.cpus)) if role.cpus else usual


def _requestable(cores: float) -> float:
    return math.floor(cores) if cores >= 1 else max(0.01, math.floor(100 * cores) / 100)
