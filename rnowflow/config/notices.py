"""Settings that are allowed, but don't do what their author may think."""

from collections.abc import Iterator
from typing import NamedTuple

from rnowflow.config.compose import Composed
from rnowflow.config.groups import default_values
from rnowflow.config.implied import fallback_notice
from rnowflow.config.schema import Config, Rollout
from rnowflow.interfaces import Algorithm

_FORMATTING = ("max_context_window", "reasoning_mode", "tool_format")


class Notices(NamedTuple):
    dropped: list[str]
    """Keys of the file that a choice on the command line has set aside."""
    cautions: list[str]
    idle_in_training: list[str]


def cautions(composed: Composed, config: Config, algorithm: Algorithm) -> Iterator[str]:
    if notice := fallback_notice(composed):
        yield notice
    if config.trainer.max_billing is not None and config.runtime.price_per_hour is None:
        yield "trainer.max_billing is ignored, since runtime.price_per_hour is not set."
    if config.rollout.max_staleness and config.samples and not getattr(algorithm, "mismatch_cap", None):
        yield "Stale tokens are not corrected, since algorithm.mismatch_cap is not set."
    if config.rollout.thinking_tokens and config.rollout.max_tokens is None and config.samples:
        yield "rollout.thinking_tokens has no effect, since rollout.max_tokens sets no limit to add it to."


def idle_in_training(composed: Composed, config: Config, algorithm: Algorithm) -> Iterator[str]:
    name = config.algorithm.name
    idle: dict[str, str] = {}
    if "teacher" not in algorithm.needs:
        idle |= dict.fromkeys(
            ("teacher.path", "teacher.agentic"), f"{name} has no teacher; only `rnowflow generate` uses it"
        )
        idle |= dict.fromkeys(
            ("teacher.engine", "teacher.tensor_parallel", "runtime.teacher"), f"{name} has no teacher"
        )
    if config.runtime.device == "cpu":
        idle |= dict.fromkeys(("runtime.gpu_gib", "runtime.offload"), "the run uses no GPU")
    if config.runtime.name == "local":
        idle |= dict.fromkeys(("runtime.stall_minutes", "runtime.max_restarts"), "runtime=local has no actors")
    if "critic" not in algorithm.needs:
        idle["trainer.critic_learning_rate"] = f"{name} has no critic"
    if not config.doctor.rollback_on:
        keys = "doctor.rollback_factor", "doctor.max_rollbacks", "doctor.checkpoint_step"
        idle |= dict.fromkeys(keys, "doctor.rollback_on names no rule")
    if config.model.tuning == "full":
        idle |= dict.fromkeys(("model.qlora_rank", "model.qlora_alpha"), "full fine-tuning has no adapter")
    if not config.samples:
        sampling = [f"rollout.{key}" for key in Rollout.model_fields if key not in _FORMATTING]
        idle |= dict.fromkeys(
            (*sampling, "data.group_size", "reward.name", "runtime.sampler", "runtime.rollouts"),
            f"{name} samples nothing",
        )
        del idle["rollout.engine"]  # its evals may sample
    given = {".".join(key.split(".")[:2]) for key in (*composed.layer.lines, *composed.overridden)}
    idle = {key: reason for key, reason in idle.items() if key in given}
    for key, reason in idle.items():
        section, field = key.split(".")
        if getattr(config, section).model_dump()[field] != default_values()[section][field]:
            yield f"{key} has no effect on training: {reason}."
