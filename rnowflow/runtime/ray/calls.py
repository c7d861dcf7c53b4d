"""Calling an actor: its errors come back as themselves, and its death as `Lost`."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayActorError, RayError, RayTaskError

from rnowflow.errors import Failed, Refused, Unavailable
from rnowflow.runtime.ray.layout import WorkerSlot


class Lost(Exception):
    """An actor has died, or its node with something that it held."""

    def __init__(self, cause: str, seat: WorkerSlot | None = None) -> None:
        super().__init__(cause)
        self.seat = seat


class WeightsLost(Lost):
    """An actor was sent weights, but the node that held them has gone."""


class SamplerLost(Exception):
    """Raised in a rollout worker, which itself is well."""


async def answer(reference: Any) -> Any:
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
        raise Lost(_cause_of_death(str(error))) from error
    except RayError as error:
        raise Lost(next(iter(str(error).splitlines()), type(error).__name__)) from error


def _cause_of_death(report: str) -> str:
    if "node" in report and any(
        words in report for words in ("node has died", "node was terminated", "node death")
    ):
        return "its node was lost"
    if "ran out of memory" in report or "low on memory" in report:
        return "its node ran out of memory"
    return "its process died"
