"""The ways to put a run's workers on its GPUs that its config leaves open, with the preferred ones first."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from rnowflow.config.validate import Settings
from rnowflow.errors import Refused
from rnowflow.interfaces import ModelSize, StandaloneEngine
from rnowflow.runtime.planning.gpus import Gpus
from rnowflow.runtime.ray import layout

_TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16)


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    """Which workers are on which GPUs."""

    settings: Settings
    """The run's settings, with the keys filled in that give this arrangement."""
    roles: Counter[frozenset[str]]
    """How many GPUs hold each combination of learner, sampler and teacher."""
    samplers: int
    in_one_process: bool
    offloads: bool = False

    def gpus_of(self, role: str) -> int:
        return sum(count for roles, count in self.roles.items() if role in roles)

    @property
    def takes_turns(self) -> bool:
        """Whether samplers share GPUs with the learner, and work only between its updates."""
        shared = any({"learner", "sampler"} <= roles for roles in self.roles)
        return shared and not self.settings.config.rollout.max_staleness


def in_this_process(
    settings: Settings, gpus: Gpus, policy: ModelSize, teacher: ModelSize | None, *, training: bool
) -> Iterator[list[Arrangement]]:
    """`runtime=local` has everything on the first GPU, but for the further GPUs that an engine spreads over."""
    samples = settings.config.samples
    served = samples and isinstance(settings.engine, StandaloneEngine)
    for taught in _teacher_spreads(settings, teacher, gpus):
        arrangements = []
        for spread in _sampler_spreads(taught, policy, gpus):
            counts = {
                "learner": int(training or not served),
                "sampler": _sampler_gpus(spread) * samples,
                "teacher": (spread.config.teacher.tensor_parallel or 1) * (teacher is not None),
            }
            roles = Counter(
                frozenset(role for role, count in counts.items() if gpu < count)
                for gpu in range(max(counts.values()))
            )
            arrangements.append(
                Arrangement(settings=spread, roles=roles, samplers=int(samples), in_one_process=True)
            )
        yield arrangements


def on_ray(
    settings: Settings, gpus: Gpus, policy: ModelSize, teacher: ModelSize | None
) -> Iterator[list[Arrangement]]:
    """Yield a list for each division of the GPUs, with an arrangement for each tensor-parallel size."""
    for divided, teacher_shared in product(_divisions(settings, gpus), _teacher_places(settings, teacher)):
        for taught in _teacher_spreads(divided.updated("runtime.teacher", shared=teacher_shared), teacher, gpus):
            arrangements = []
            for spread in _sampler_spreads(taught, policy, gpus):
                with suppress(Refused):  # the spread doesn't divide the learner's ranks
                    arrangements.append(laid_out(spread, gpus))
            yield [arrangement for arrangement in arrangements if arrangement.roles.total() <= gpus.count]


def laid_out(settings: Settings, gpus: Gpus) -> Arrangement:
    """Ask the layout that Ray will be given, so that the plan and the run can't differ."""
    settings = settings.updated("runtime", gpus=gpus.count)
    placed = layout.plan(settings, layout.Hardware([{"GPU": gpus.per_node, "CPU": 1}]))
    roles = defaultdict(set)
    for seat in placed.seats:
        for gpu in seat.gpus:
            roles[seat.bundle, gpu].add(seat.role)
    return Arrangement(
        settings=settings,
        roles=Counter(map(frozenset, roles.values())),
        samplers=len(placed.of("sampler")),
        in_one_process=False,
    )


def _divisions(settings: Settings, gpus: Gpus) -> Iterator[Settings]:
    """Yield the default division of the GPUs, then those that give the samplers half of them, or fewer."""
    yield settings
    runtime = settings.config.runtime
    if not settings.config.samples or runtime.sampler.shared:
        return
    apart = settings.updated("runtime.sampler", shared=False)
    yield apart
    if runtime.learner.replicas is None:
        for sampler_gpus in reversed([count for count in _TENSOR_PARALLEL_SIZES if count < gpus.count]):
            yield apart.updated("runtime.learner", replicas=gpus.count - sampler_gpus)
    if runtime.sampler.shared is None and settings.config.rollout.max_staleness:
        yield settings.updated("runtime.sampler", shared=True)


def _teacher_places(settings: Settings, teacher: ModelSize | None) -> list[bool | None]:
    shared = settings.config.runtime.teacher.shared
    return [None, False] if teacher and shared is None else [shared]


def _teacher_spreads(settings: Settings, teacher: ModelSize | None, gpus: Gpus) -> Iterator[Settings]:
    config, engine = settings.config, settings.engine
    yield settings
    may_spread = config.teacher.tensor_parallel is None and config.teacher.engine != "torch"
    if teacher and may_spread and isinstance(engine, StandaloneEngine) and config.rollout.temperature == 1:
        for count in _TENSOR_PARALLEL_SIZES[1:]:
            if count <= min(gpus.count, gpus.per_node) and engine.for_teacher(count).spread_over(count, teacher):
                yield settings.updated("teacher", tensor_parallel=count)


def _sampler_spreads(settings: Settings, policy: ModelSize, gpus: Gpus) -> Iterator[Settings]:
    engine = settings.engine
    if not (settings.config.samples and isinstance(engine, StandaloneEngine)):
        yield settings
        return
    for count in sorted({*_TENSOR_PARALLEL_SIZES, engine.gpus}):
        if count <= min(gpus.count, gpus.per_node) and (spread := engine.spread_over(count, policy)):
            yield replace(settings, engine=spread)


def _sampler_gpus(settings: Settings) -> int:
    return settings.engine.gpus if isinstance(settings.engine, StandaloneEngine) else 1
