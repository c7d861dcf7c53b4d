"""Awaits calls to actors, and translates Ray's errors into rnowflow's."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayActorError, RayError, RayTaskError

from rnowflow.errors import Failed, Refused, Unavailable
from rnowflow.runtime.ray.layout import WorkerSlot


class ActorLost(Exception):
    """An actor has died, or a node has died with an object that was needed."""

    def __init__(self, cause: str, slot: WorkerSlot | None = None) -> None:
        super().__init__(cause)
        self.slot = slot


class WeightsLost(ActorLost):
    """An actor was sent weights, but the node that held them has gone."""


class SamplerLost(Exception):
    """A rollout worker's sampler has died. The rollout worker itself is healthy."""


async def await_result(reference: Any) -> Any:
    """Return a call's result. An expected error is raised as itself, and the actor's death as `ActorLost`."""
    try:
        return await reference
    except asyncio.CancelledError:
        with suppress(RayError):
            ray.cancel(reference)
        raise
    except RayTaskError as error:
        if isinstance(error.cause, Refused | Failed | Unavailable | SamplerLost | OSError):
            raise error.cause from error
        if isinstance(error.cause, ObjectLostError | RayActorError):
            raise WeightsLost("the weights were lost with their node") from error
        raise RuntimeError(str(error)) from None
    except RayActorError as error:
        if getattr(error, "actor_init_failed", False):
            fix = "install the same rnowflow and plugins on every node"
            raise Failed(
                f"A worker could not start: {str(error).strip().splitlines()[-1]}\n  fix: {fix}"
            ) from error
        raise ActorLost(_cause_of_death(str(error))) from error
    except RayError as error:
        raise ActorLost(next(iter(str(error).splitlines()), type(error).__name__)) from error


def _cause_of_death(report: str) -> str:
    if "node" in report and any(
        phrase in report for phrase in ("node has died", "node was terminated", "node death")
    ):
        return "its node was lost"
    if "ran out of memory" in report or "low on memory" in report:
        return "its node ran out of memory"
    return "its process died"
