"""Values that the config leaves open, and that follow from its other keys or from the machine."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rnowflow.config.overrides import COMMAND_LINE
from rnowflow.config.schema import SUPERVISED
from rnowflow.interfaces import StandaloneEngine
from rnowflow.registry import registry
from rnowflow.utils.machine import cluster_address, is_loopback, visible_gpus

if TYPE_CHECKING:
    from rnowflow.config.compose import Composed

FALLBACK_ENGINE = "torch"
"""The engine that samples where vLLM can't."""

_USUAL_MISMATCH_CAP = 2.0
_WINDOW = "rollout.max_context_window"
_rented: ContextVar[bool] = ContextVar("rented", default=False)


@contextmanager
def on_rented_gpus(rented: bool) -> Iterator[None]:
    """Compose configs as another machine would, which has GPUs and the packages that `./start` installs there."""
    token = _rented.set(rented)
    try:
        yield
    finally:
        _rented.reset(token)


def is_installed(package: str) -> bool:
    return _rented.get() or bool(find_spec(package))


def fill_in(composed: "Composed") -> None:
    _pair_algorithm_and_data(composed)
    if isinstance(composed.get("rollout"), dict) and composed.get("rollout.engine") is None:
        suits_vllm = composed.dataset_type not in SUPERVISED and _on_gpus(composed) and not _against_vllm(composed)
        composed.values["rollout"]["engine"] = "vllm" if suits_vllm else FALLBACK_ENGINE
        composed.left_open |= {"rollout.engine"}
    if _WINDOW not in composed.layer.lines and composed.origin(_WINDOW)[0] != COMMAND_LINE:
        composed.left_open |= {_WINDOW}
    if isinstance(composed.get("trainer"), dict) and composed.get("trainer.learning_rate") is None:
        composed.values["trainer"]["learning_rate"] = default_learning_rate(composed)
    _correct_mismatch(composed)


def default_learning_rate(composed: "Composed") -> float:
    """An adapter's rate would destroy a model whose own weights are trained."""
    if str(composed.get("model.tuning")).strip().lower() != "full":
        return 1e-4
    return 1e-5 if composed.dataset_type in SUPERVISED else 1e-6


def _pair_algorithm_and_data(composed: "Composed") -> None:
    """A dataset_type implies its algorithm, and an algorithm on the command line its dataset_type."""
    algorithms, name = registry().offers["algorithm"], composed.get("algorithm.name")
    if name is None and isinstance(composed.get("algorithm"), dict):
        composed.values["algorithm"]["name"] = (
            composed.dataset_type if composed.dataset_type in algorithms else "grpo"
        )
    elif (
        composed.overridden & {"algorithm.name", "dataset_type"} == {"algorithm.name"} and str(name) in algorithms
    ):
        composed.values["dataset_type"] = algorithms[name].part.dataset_type


def fallback_notice(composed: "Composed") -> str | None:
    """Say why a run on GPUs doesn't get vLLM, unless its config has chosen the engine."""
    chosen_here = "rollout.engine" in composed.left_open and composed.dataset_type not in SUPERVISED
    if chosen_here and (reason := _against_vllm(composed)) and _on_gpus(composed):
        return f"The {FALLBACK_ENGINE} engine samples, since {reason}."
    return None


def _against_vllm(composed: "Composed") -> str | None:
    if str(composed.get("model.tuning")).lower() == "qlora":
        return "vLLM can't sample from the 4-bit weights that qlora trains"
    if str(composed.get("runtime.device")).lower().startswith("cuda:"):
        return "runtime.device names one GPU. For vLLM, choose it with CUDA_VISIBLE_DEVICES"
    if not is_installed("vllm"):
        return "vLLM is not installed. `./start` installs it on a machine with a GPU, as does `pip install vllm`"
    return None


def _on_gpus(composed: "Composed") -> bool:
    if str(composed.get("runtime.device")).lower() == "cpu":
        return False
    if _rented.get():
        return True
    address = cluster_address(composed.get("runtime.address"))
    # A cluster's head often has no GPU, and vLLM is installed there for the sake of the nodes that do.
    return bool(address and not is_loopback(str(address).rpartition(":")[0])) or visible_gpus() > 0


def _correct_mismatch(composed: "Composed") -> None:
    """Tokens from older weights, or from other arithmetic than the learner's, are weighted for the difference."""
    algorithm = registry().offers["algorithm"].get(str(composed.get("algorithm.name")))
    engine = registry().offers["engine"].get(str(composed.get("rollout.engine")))
    dtype = str(composed.get("model.dtype")).strip().lower()
    differs = (
        str(composed.get("rollout.max_staleness")) != "0"
        or (engine and issubclass(engine.part, StandaloneEngine))
        or dtype == "bfloat16"
        or (dtype == "auto" and _on_gpus(composed))
    )
    if differs and algorithm and "mismatch_cap" in {field.name for field in dataclasses.fields(algorithm.part)}:
        composed.values["algorithm"].setdefault("mismatch_cap", _USUAL_MISMATCH_CAP)
