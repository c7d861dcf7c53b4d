"""Settings that are well-formed but can't be honoured. Each is refused, never ignored."""

from collections.abc import Iterator

from rnowflow.config.compose import Composed
from rnowflow.config.implied import is_installed
from rnowflow.config.schema import SUPERVISED, Config, Doctor, Runtime
from rnowflow.errors import suggest
from rnowflow.interfaces import Algorithm, Engine, StandaloneEngine
from rnowflow.registry import registry


def refusals(composed: Composed, algorithm: Algorithm | None) -> Iterator[tuple[str, str, str]]:
    """Key, cause and fix. It reads unvalidated values, so that these are reported with all other problems."""

    def number(key: str) -> float | None:
        try:
            return float(str(composed.get(key)))
        except ValueError:
            return None

    name, kind = composed.get("algorithm.name"), composed.dataset_type
    if algorithm and kind in ("rl", "distill", *SUPERVISED) and kind != algorithm.dataset_type:
        cause = f"{name} trains dataset_type {algorithm.dataset_type}, not {kind}"
        yield "algorithm.name", cause, "remove algorithm.name, or change dataset_type"
    if algorithm and "teacher" in algorithm.needs and not composed.get("teacher.path"):
        yield (
            "teacher.path",
            f"teacher.path is missing, and {name} needs it",
            "set it to a Hub id, a folder or a run",
        )
    if str(composed.get("model.tuning")).lower() == "qlora" and not is_installed("bitsandbytes"):
        yield "model.tuning", "qlora needs bitsandbytes, which is not installed", "pip install bitsandbytes"
    if kind in SUPERVISED and number("rollout.max_context_window") == 1:
        yield "rollout.max_context_window", "rollout.max_context_window leaves no token to learn", "raise it"

    if number("trainer.save_step") == 0:
        yield (
            "trainer.save_step",
            "trainer.save_step can't be 0",
            "use -1 to save at the end only, or N for every N",
        )
    group_size = number("data.group_size")
    if algorithm and group_size and 0 < group_size < algorithm.min_group_size:
        cause = f"data.group_size is too small: {composed.get('algorithm.name')} compares the rollouts of a group"
        yield "data.group_size", cause, f"use at least {algorithm.min_group_size}"
    if number("data.val_split") and composed.get("data.eval_file"):
        yield (
            "data.val_split",
            "data.val_split and data.eval_file both name held-out rows",
            "keep one of them",
        )


def placement_keys(runtime: Runtime) -> list[str]:
    """Those that are set and that only Ray can honour."""
    keys = [key for key in ("address", "gpus") if getattr(runtime, key)]
    for name, role in runtime.roles.items():
        keys += [
            f"{name}.{key}" for key, value in role if value not in (None, {}) and (key, value) != ("replicas", 1)
        ]
    return [f"runtime.{key}" for key in keys]


def runtime_refusals(config: Config, engine: Engine | None) -> Iterator[tuple[str, str, str]]:
    runtime, teacher = config.runtime, config.teacher
    if runtime.name == "local":
        for key in placement_keys(runtime):
            yield key, f"{key} needs Ray, but runtime.name is local", "use runtime=ray, or remove it"
    elif runtime.device.startswith("cuda:") and (runtime.name == "ray" or placement_keys(runtime)):
        yield (
            "runtime.device",
            "Ray chooses each worker's GPU",
            "use runtime.device=cuda, and CUDA_VISIBLE_DEVICES",
        )
    if "://" in (runtime.address or ""):
        fix = "give the head's HOST:PORT, or `auto` on one of its nodes; for a Jobs URL, use `rnowflow login`"
        yield "runtime.address", "runtime.address can't be a URL", fix
    standalone = isinstance(engine, StandaloneEngine)
    if standalone and config.model.tuning == "qlora":
        cause = f"{config.rollout.engine} can't sample from the 4-bit weights that qlora trains"
        yield "model.tuning", cause, "use rollout=torch, or model.tuning=lora"
    takes_turns = standalone and config.samples and not config.rollout.max_staleness
    if runtime.offload and engine and not (takes_turns and config.model.tuning == "lora"):
        cause = "runtime.offload needs an adapter, and an engine of its own that samples between updates"
        yield "runtime.offload", cause, "use model.tuning=lora rollout=vllm rollout.max_staleness=0, or remove it"
    if standalone and runtime.device.startswith("cuda:"):
        yield (
            "runtime.device",
            f"{config.rollout.engine} takes the first GPUs",
            "choose them with CUDA_VISIBLE_DEVICES",
        )
    if teacher.engine == "vllm" or (teacher.tensor_parallel or 1) > 1:
        key = "teacher.engine" if teacher.engine == "vllm" else "teacher.tensor_parallel"
        if engine and (not standalone or teacher.engine == "torch"):
            yield (
                key,
                f"{key} needs vLLM to sample and to score",
                "add rollout=vllm teacher.engine=vllm, or remove it",
            )
        elif config.rollout.temperature != 1:
            yield (
                key,
                "vLLM scores a teacher's tokens at temperature 1 only",
                f"set rollout.temperature=1, or remove {key}",
            )


def doctor_refusals(doctor: Doctor) -> Iterator[tuple[str, str, str]]:
    known = registry().offers["rule"]
    for key in ("ignore", "stop_on", "rollback_on"):
        for name in getattr(doctor, key):
            if name not in known:
                yield f"doctor.{key}", f"doctor.{key} names no rule {name!r}", suggest(name, known)
            elif key != "ignore" and name in doctor.ignore:
                yield f"doctor.{key}", f"{name} is in both doctor.ignore and doctor.{key}", "keep one"


def mcp_addresses(composed: Composed) -> list[str]:
    given = composed.get("rollout.mcp_url")
    return [one for one in (given if isinstance(given, list) else [given]) if one and isinstance(one, str)]
