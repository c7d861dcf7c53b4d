"""Explains a plan to the user, and finds what would work if it doesn't fit."""

from collections.abc import Iterator
from contextlib import suppress

from rnowflow.config.implied import FALLBACK_ENGINE
from rnowflow.errors import Refused
from rnowflow.runtime.planning.gpus import RENTABLE, Gpus
from rnowflow.runtime.planning.plan import Plan
from rnowflow.runtime.planning.planner import ROOM_TO_REPLY, WINDOWS, Planner
from rnowflow.runtime.planning.workload import workload_of


def notes(planner: Planner, plan: Plan) -> list[str]:
    """What the plan has changed that a user might not expect, with the reasons."""
    given, said = planner.project.settings, []
    planned = plan.settings.config.rollout
    if plan.engine not in (None, given.config.rollout.engine):
        try:
            usual = planner.best(given, plan.gpus)
            reason = "even with the learner offloaded, its cache would be small" if usual.fits else usual.problem
        except Refused as refusal:
            reason = refusal.problems.found[0].cause
        said.append(
            f"The {plan.engine} engine samples, since {given.config.rollout.engine} doesn't fit: {reason}."
        )
    if planned.max_context_window < given.config.rollout.max_context_window:
        said.append(
            f"rollout.max_context_window is {planned.max_context_window:,}, since longer episodes wouldn't "
            f"fit {plan.gpus}. Episodes that reach it are cut off."
        )
    return said


def advice(planner: Planner, gpus: Gpus) -> list[str]:
    """Changes of which each, made alone, has been planned and fits."""
    changes = []
    for alternatives in _alternatives(planner, bfloat16=gpus.bfloat16):
        for override in alternatives:
            with suppress(Refused):
                if planner.plan(gpus, planner.project.settings.overridden(*override.split())).fits:
                    changes.append(override)
                    break
    if larger := smallest_hardware(planner, beyond=gpus):
        changes.append(f"{larger} of GPUs")
    return changes


def smallest_hardware(planner: Planner, beyond: Gpus | None = None) -> Gpus | None:
    for gpus in map(Gpus.parse, RENTABLE):
        with suppress(Refused):
            is_larger = beyond is None or gpus.count * gpus.memory > beyond.count * beyond.usable
            if is_larger and planner.plan(gpus).fits:
                return gpus
    return None


def refusal(planner: Planner, plan: Plan) -> Refused:
    changes = advice(planner, plan.gpus) or ["a smaller model (`rnowflow --help` lists presets)"]
    cause = f"{planner.project.model.base} doesn't fit {plan.gpus}: {plan.problem}"
    return Refused(cause, f"use {', or '.join(changes)}")


def _alternatives(planner: Planner, *, bfloat16: bool) -> Iterator[list[str]]:
    """Kinds of change, each with its mildest first."""
    settings = planner.project.settings
    config, engine = settings.config, settings.engine
    if config.samples and config.rollout.engine != FALLBACK_ENGINE:
        yield [f"rollout={FALLBACK_ENGINE}"]
    keys = ("tensor_parallel", "gpu_share", "cache_gib")
    yield [f"~rollout.{key}" for key in keys if getattr(engine, key, None)]
    yield ["~runtime.offload"] * (config.runtime.offload is not None)
    yield ["model.dtype=bfloat16"] * (config.model.dtype == "float32")
    yield ["rollout.max_staleness=0"] * (config.rollout.max_staleness > 0)
    shortest = planner.rows.longest + ROOM_TO_REPLY
    yield [
        f"rollout.max_context_window={window}"
        for window in WINDOWS
        if shortest <= window < workload_of(config, planner.rows, planner.thinks, None).context
    ]
    if config.model.tuning == "full":
        yield ["model.tuning=lora"]
    elif config.model.tuning == "lora" and planner.policy_size(settings, bfloat16=bfloat16).suits_qlora:
        yield ["model.tuning=qlora"]
