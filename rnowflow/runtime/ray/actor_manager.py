"""Creates a run's actors in its placement group, polls their heartbeats, and counts their restarts."""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rnowflow import __version__
from rnowflow.config.schema import Runtime
from rnowflow.errors import Refused
from rnowflow.interfaces import Sampler
from rnowflow.runtime.ray.calls import ActorLost, await_result
from rnowflow.runtime.ray.connection import Cluster
from rnowflow.runtime.ray.layout import Layout, WorkerSlot, format_resources
from rnowflow.runtime.ray.watchdog import Watchdog, WorkerFailure
from rnowflow.runtime.ray.worker_actor import ACTOR_CLASSES, ActorInfo, Heartbeat
from rnowflow.utils import privacy
from rnowflow.utils.machine import is_loopback
from rnowflow.utils.tasks import cancel_all

if TYPE_CHECKING:
    from rnowflow.runtime.ray.actor_group import ActorGroup

log = logging.getLogger(__name__)

_MAX_CONCURRENCY = 100_000
_PLACEMENT_NOTICE_SECONDS = 5
_FORWARDED_VARIABLES = ("HF_TOKEN", "NCCL_", "TORCH_NCCL_", "GLOO_")


@dataclass(eq=False)
class Actor:
    """The driver's handle on a running actor."""

    slot: WorkerSlot
    handle: Any
    info: ActorInfo
    watchdog: Watchdog

    def send(self, method: str, *arguments: Any) -> Any:
        """Call a method of the actor's service. The result stays on its node until the reference is awaited."""
        return self.handle.call.remote(method, *arguments)

    async def wait(self, reference: Any, task: str) -> Any:
        """Await a call's result. `task` completes "waiting for the actor to ..." in the report of a stall."""
        with self.watchdog.waiting_for(f"the trainer is waiting for {self.slot} to {task}"):
            result = await await_result(reference)
        self.watchdog.record_progress()
        return result


class ActorManager:
    """Owns a run's placement group, its watchdog and its actor groups."""

    def __init__(self, cluster: Cluster, layout: Layout, runtime: Runtime, env_secrets: Mapping[str, str]) -> None:
        self.layout, self._runtime, self._secrets = layout, runtime, env_secrets
        self._on_loopback = is_loopback(ray.util.get_node_ip_address())
        self._run_token = secrets.token_hex(6)
        self.watchdog = Watchdog(self._runtime.stall_minutes)
        self.replaced: list[str] = []
        self._restarts: dict[str, int] = {}
        self._highest_step = -1
        self._logged: set[str] = set()
        self.groups: list[ActorGroup] = []
        self.samplers: Sampler | None = None
        """The sampler pool, once all workers have started."""
        if cluster.private and layout.runs_that_fit(hardware := cluster.hardware()) < 1:
            needed = format_resources(layout.demand)
            available = format_resources({name: hardware.total(name) for name in layout.demand})
            fix = "lower the replicas or resources under runtime, or join a cluster with runtime.address"
            raise Refused(f"the run needs {needed}, but this machine has {available}", fix)
        # All actors are in one placement group, so that two runs never each hold half of what the other needs.
        self._placement_group = placement_group(layout.bundles, strategy="PACK")
        self._watchdog_task = asyncio.create_task(self.watchdog.watch())

    async def wait_for_placement(self) -> None:
        ready = asyncio.ensure_future(await_result(self._placement_group.ready()))
        wanted = format_resources(self.layout.demand)
        with self.watchdog.waiting_for(f"the trainer is waiting for the cluster to have {wanted} free"):
            if not (await asyncio.wait([ready], timeout=_PLACEMENT_NOTICE_SECONDS))[0]:
                log.info("Waiting for the cluster to have %s free.", wanted)
            await self.watchdog.guard(ready)

    async def sleep_samplers(self) -> None:
        """Free the samplers' GPU memory, which a restarted learner needs to load its weights."""
        if self.samplers:
            await self.samplers.sleep()

    def record_step(self, step: int) -> None:
        """Reset the restart counts when training reaches a new highest step."""
        if step > self._highest_step:
            self._highest_step, self._restarts = step, {}

    async def close(self) -> None:
        await cancel_all([self._watchdog_task])
        await asyncio.gather(*(group.close(last=True) for group in list(self.groups)))
        remove_placement_group(self._placement_group)

    def spawn(self, slot: WorkerSlot) -> Any:
        options: dict[str, Any] = {
            "num_cpus": 0,
            "max_concurrency": _MAX_CONCURRENCY,
            "scheduling_strategy": self._in_bundle(slot),
        }
        return ray.remote(**options)(ACTOR_CLASSES[slot.role]).remote()

    async def prepare(self, slot: WorkerSlot, handle: Any) -> Actor:
        """Wait for a spawned actor, set its environment and GPUs, and check its version of rnowflow."""
        bundle = self.layout.bundles[slot.bundle]
        with self.watchdog.waiting_for(f"{slot} is waiting for a node with {format_resources(bundle)}"):
            environment = privacy.ENVIRONMENT | {"OMP_NUM_THREADS": str(slot.threads)}
            environment |= {
                name: value for name, value in os.environ.items() if name.startswith(_FORWARDED_VARIABLES)
            }
            if self._on_loopback:
                environment |= dict.fromkeys(
                    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), privacy.LOOPBACK_INTERFACE
                )
            if slot.gpus:
                # Actors that share GPUs can't each claim them, so a task finds out which ones the bundle holds.
                task = ray.remote(num_cpus=0, num_gpus=bundle["GPU"], scheduling_strategy=self._in_bundle(slot))
                ids = await await_result(task(_gpu_ids).remote())
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(ids[index] for index in slot.gpus)
            info = await await_result(handle.prepare.remote(self._run_token, environment, self._secrets))
        if info.version != __version__:
            cause = f"{info.host} has rnowflow {info.version}, and this machine {__version__}"
            raise Refused(cause, "install the same version on every node")
        return Actor(slot, handle, info, self.watchdog)

    async def poll_heartbeats(self, actor: Actor) -> None:
        """Forward an actor's logs and progress, and raise `ActorLost` when it dies."""
        name, progress = str(actor.slot), 0
        try:
            while True:
                self.watchdog.last_heartbeat[name] = time.monotonic()
                heartbeat = await await_result(actor.handle.heartbeat.remote())
                self.forward_logs(actor.slot, heartbeat)
                if heartbeat.progress != progress:
                    progress = heartbeat.progress
                    self.watchdog.record_progress()
        except ActorLost as lost:
            raise ActorLost(str(lost), actor.slot) from lost
        finally:
            del self.watchdog.last_heartbeat[name]

    def forward_logs(self, slot: WorkerSlot, heartbeat: Heartbeat) -> None:
        """Log an actor's records here. A message that several replicas send is shown once."""
        for name, level, text in heartbeat.records:
            if level > logging.DEBUG and text not in self._logged:
                self._logged.add(text)
                logging.getLogger(name).log(level, "%s", text)
            else:
                logging.getLogger(name).debug("[%s] %s", slot, text)

    def record_death(self, slot: WorkerSlot, cause: str) -> None:
        """Count a restart, and raise `WorkerFailure` once the worker exceeds `runtime.max_restarts`."""
        name = str(slot)
        self._restarts[name] = deaths = self._restarts.get(name, 0) + 1
        if deaths > self._runtime.max_restarts:
            raise WorkerFailure(
                f"{name.capitalize()} was lost {deaths} times without the run getting further: {cause}.\n"
                "  fix: if memory ran out, lower its memory use; if nodes come and go, raise runtime.max_restarts"
            )
        self.replaced.append(name)
        self.watchdog.record_progress()
        effect = "the run goes back to its last checkpoint" if slot.role == "learner" else "its work is done again"
        log.warning("%s is lost: %s. It is replaced, and %s.", name.capitalize(), cause, effect)

    def _in_bundle(self, slot: WorkerSlot) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self._placement_group, slot.bundle)


def _gpu_ids() -> list[str]:
    return sorted(map(str, ray.get_gpu_ids()))
