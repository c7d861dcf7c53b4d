"""Values that the config leaves open, and that follow from its other keys or from the machine."""

import dataclasses
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rnowflow.config.schema import SUPERVISED
from rnowflow.machine import cluster_address, is_loopback, visible_gpus
from rnowflow.parts import StandaloneEngine
from rnowflow.registry import registry

if TYPE_CHECKING:
    from rnowflow.config.compose import Composed

_USUAL_MISMATCH_CAP = 2.0


def fill_in(composed: "Composed") -> None:
    _pair_algorithm_and_data(composed)
    if isinstance(composed.get("rollout"), dict) and composed.get("rollout.engine") is None:
        composed.values["rollout"]["engine"] = "vllm" if _suits_vllm(composed) else "torch"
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


def _suits_vllm(composed: "Composed") -> bool:
    device, tuning = (str(composed.get(key)).lower() for key in ("runtime.device", "model.tuning"))
    if (
        device not in ("auto", "cuda")
        or tuning == "qlora"
        or composed.dataset_type in SUPERVISED
        or not find_spec("vllm")
    ):
        return False
    address = cluster_address(composed.get("runtime.address"))
    # A cluster's head often has no GPU, and vLLM is installed there for the sake of the nodes that do.
    return bool(address and not is_loopback(str(address).rpartition(":")[0])) or visible_gpus() > 0


def _correct_mismatch(composed: "Composed") -> None:
    """Tokens from older weights, or from other arithmetic than the learner's, are weighted for the difference."""
    algorithm = registry().offers["algorithm"].get(str(composed.get("algorithm.name")))
    engine = registry().offers["engine"].get(str(composed.get("rollout.engine")))
    differs = str(composed.get("rollout.max_staleness")) != "0" or (
        engine and issubclass(engine.part, StandaloneEngine)
    )
    if differs and algorithm and "mismatch_cap" in {field.name for field in dataclasses.fields(algorithm.part)}:
        composed.values["algorithm"].setdefault("mismatch_cap", _USUAL_MISMATCH_CAP)
