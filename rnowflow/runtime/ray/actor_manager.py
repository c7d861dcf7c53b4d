"""A run's actors in their placement group: making them, listening to them, and counting their deaths."""

import asyncio
import logging
import os
import secrets
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rnowflow import __version__
from rnowflow.errors import Refused
from rnowflow.interfaces import Sampler
from rnowflow.project.load import Project
from rnowflow.runtime.ray.calls import Lost, answer
from rnowflow.runtime.ray.connection import Cluster
from rnowflow.runtime.ray.layout import Layout, WorkerSlot, described
from rnowflow.runtime.ray.watchdog import Breakdown, Watchdog
from rnowflow.runtime.ray.worker_actor import STATIONS, Heartbeat, Whereabouts
from rnowflow.utils import privacy
from rnowflow.utils.machine import is_loopback
from rnowflow.utils.tasks import cancel_all

if TYPE_CHECKING:
    from rnowflow.runtime.ray.actor_group import ActorGroup

log = logging.getLogger(__name__)

_CALLS_AT_ONCE = 100_000
_PLACING_SECONDS = 5
_PASSED_ON = ("HF_TOKEN", "NCCL_", "TORCH_NCCL_", "GLOO_")


@dataclass(eq=False)
class Actor:
    seat: WorkerSlot
    handle: Any
    whereabouts: Whereabouts
    watchdog: Watchdog

    def send(self, method: str, *arguments: Any) -> Any:
        """To its worker. The result stays on its node until the reference is awaited."""
        return self.handle.call.remote(method, *arguments)

    async def wait(self, reference: Any, task: str) -> Any:
        with self.watchdog.noting(f"the trainer is waiting for {self.seat} to {task}"):
            result = await answer(reference)
        self.watchdog.note_progress()
        return result


class ActorManager:
    def __init__(self, cluster: Cluster, layout: Layout, project: Project) -> None:
        self.layout, self._project = layout, project
        self._runtime = project.settings.config.runtime
        self._on_loopback = is_loopback(ray.util.get_node_ip_address())
        self._run = secrets.token_hex(6)
        self.watchdog = Watchdog(self._runtime.stall_minutes)
        self.replaced: list[str] = []
        self._recent_deaths: dict[str, int] = {}
        self._furthest = -1
        self._said: set[str] = set()
        self.teams: list[ActorGroup] = []
        self.samplers: Sampler | None = None
        """They are set once all workers have started."""
        if cluster.private and layout.runs_that_fit(hardware := cluster.hardware()) < 1:
            has = described({name: hardware.total(name) for name in layout.demand})
            fix = "lower the replicas or resources under runtime, or join a cluster with runtime.address"
            raise Refused(f"the run needs {described(layout.demand)}, but this machine has {has}", fix)
        # One group for all, so that two runs never each hold half of what the other needs.
        self._group = placement_group(layout.bundles, strategy="PACK")
        self._watching = asyncio.create_task(self.watchdog.watch())

    async def placed(self) -> None:
        ready = asyncio.ensure_future(answer(self._group.ready()))
        wanted = described(self.layout.demand)
        with self.watchdog.noting(f"the trainer is waiting for the cluster to have {wanted} free"):
            if not (await asyncio.wait([ready], timeout=_PLACING_SECONDS))[0]:
                log.info("Waiting for the cluster to have %s free.", wanted)
            await self.watchdog.guarded(ready)

    async def make_room_for_learners(self) -> None:
        """A sampler that is awake may hold the memory in which replaced learners have to load their weights."""
        if self.samplers:
            await self.samplers.sleep()

    def reached(self, step: int) -> None:
        """Deaths are forgiven once the run is further than it has ever been."""
        if step > self._furthest:
            self._furthest, self._recent_deaths = step, {}

    async def close(self) -> None:
        await cancel_all([self._watching])
        await asyncio.gather(*(team.close(last=True) for team in list(self.teams)))
        remove_placement_group(self._group)

    def spawn(self, seat: WorkerSlot) -> Any:
        options: dict[str, Any] = {
            "num_cpus": 0,
            "max_concurrency": _CALLS_AT_ONCE,
            "scheduling_strategy": self._in_bundle(seat),
        }
        return ray.remote(**options)(STATIONS[seat.role]).remote()

    async def greet(self, seat: WorkerSlot, handle: Any) -> Actor:
        bundle = self.layout.bundles[seat.bundle]
        with self.watchdog.noting(f"{seat} is waiting for a node with {described(bundle)}"):
            environment = privacy.ENVIRONMENT | {"OMP_NUM_THREADS": str(seat.threads)}
            environment |= {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
            if self._on_loopback:
                environment |= dict.fromkeys(
                    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), privacy.LOOPBACK_INTERFACE
                )
            if seat.gpus:
                # Actors that share GPUs can't each claim them, so a task finds out which ones the bundle holds.
                ask = ray.remote(num_cpus=0, num_gpus=bundle["GPU"], scheduling_strategy=self._in_bundle(seat))(
                    _gpu_ids
                )
                ids = await answer(ask.remote())
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(ids[at] for at in seat.gpus)
            found = await answer(handle.prepare.remote(self._run, environment, self._project.secrets))
        if found.version != __version__:
            cause = f"{found.host} has rnowflow {found.version}, and this machine {__version__}"
            raise Refused(cause, "install the same version on every node")
        return Actor(seat, handle, found, self.watchdog)

    async def listen(self, actor: Actor) -> None:
        """Until it dies."""
        name, done = str(actor.seat), 0
        try:
            while True:
                self.watchdog.heard_at[name] = time.monotonic()
                pulse = await answer(actor.handle.pulse.remote())
                self.relay(actor.seat, pulse)
                if pulse.progress != done:
                    done = pulse.progress
                    self.watchdog.note_progress()
        except Lost as lost:
            raise Lost(str(lost), actor.seat) from lost
        finally:
            del self.watchdog.heard_at[name]

    def relay(self, seat: WorkerSlot, pulse: Heartbeat) -> None:
        """Replicas say the same things, which the terminal shows once."""
        for name, level, text in pulse.records:
            if level > logging.DEBUG and text not in self._said:
                self._said.add(text)
                logging.getLogger(name).log(level, "%s", text)
            else:
                logging.getLogger(name).debug("[%s] %s", seat, text)

    def note_death(self, seat: WorkerSlot, cause: str) -> None:
        name = str(seat)
        self._recent_deaths[name] = deaths = self._recent_deaths.get(name, 0) + 1
        if deaths > self._runtime.max_restarts:
            raise Breakdown(
                f"{name.capitalize()} was lost {deaths} times without the run getting further: {cause}.\n"
                "  fix: if memory ran out, lower what it holds; if nodes come and go, raise runtime.max_restarts"
            )
        self.replaced.append(name)
        self.watchdog.note_progress()
        sequel = "the run goes back to its last checkpoint" if seat.role == "learner" else "its work is done again"
        log.warning("%s is lost: %s. It is replaced, and %s.", name.capitalize(), cause, sequel)

    def _in_bundle(self, seat: WorkerSlot) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self._group, seat.bundle)


def _gpu_ids() -> list[str]:
    return sorted(map(str, ray.get_gpu_ids()))
