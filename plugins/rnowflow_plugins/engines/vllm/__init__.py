"""`rollout=vllm`: samples with vLLM, which loads the model by itself and is sent each step's weights."""

import os
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Self

from rnowflow.api import (
    Budget,
    Engine,
    Footprint,
    ModelSize,
    Refused,
    Sampler,
    ServedModel,
    SettingError,
    StandaloneEngine,
    Workload,
)
from rnowflow_plugins.engines.room import Room
from rnowflow_plugins.engines.vllm import memory

# vLLM reports its usage, and listens on the machine's outside address, unless it is told otherwise.
_AT_HOME = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"),
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_UNLESS_SET = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


@dataclass(frozen=True, kw_only=True)
class VllmEngine(Room, StandaloneEngine):
    max_sequences: int = 256
    gpu_share: float | None = None
    """The share of each GPU's memory that vLLM takes. Unset, the memory planner chooses it."""
    tensor_parallel: int | None = None
    """The GPUs of one sampler. Unset, the memory planner chooses as few as leave an ample cache."""
    eager: bool = False
    """Don't compile the model or record CUDA graphs: a quicker start, and slower decoding."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpus < 1:
            raise SettingError("tensor_parallel", "must be at least 1", "raise it, or remove it")
        if self.gpu_share is not None and not 0 < self.gpu_share <= 1:
            raise SettingError("gpu_share", "must be above 0 and at most 1", "give a share, such as 0.5")

    @property
    def gpus(self) -> int:
        return 1 if self.tensor_parallel is None else self.tensor_parallel

    def footprint(self, model: ModelSize, workload: Workload, gpu_memory: int) -> Footprint:
        return memory.footprint(self, model, workload, gpu_memory)

    def within(self, budget: Budget) -> Self:
        return replace(self, gpu_share=self.gpu_share or min(1.0, round(budget.share, 4)))

    def check_model(self, model: ModelSize) -> None:
        if model.quantization and model.trained_parameters and not model.adapter_parameters:
            cause = (
                f"vLLM keeps this model in {model.quantization}, so it can't take weights that are tuned in full"
            )
            raise Refused(cause, "use model.tuning=lora, or rollout=torch")

    def spread_over(self, gpus: int, model: ModelSize) -> Self | None:
        possible = self.tensor_parallel in (None, gpus) and memory.divides(model, gpus)
        return replace(self, tensor_parallel=gpus) if possible else None

    def for_teacher(self, gpus: int) -> Self:
        return replace(self, tensor_parallel=gpus, cache_gib=None, gpu_share=None)

    def check_installed(self) -> None:
        if find_spec("vllm") is None:
            raise Refused(
                "rollout=vllm needs vLLM, which is not installed", "pip install vllm, or use rollout=torch"
            )

    def launch(self, model: ServedModel) -> Sampler:
        self.check_installed()
        os.environ.update(_UNLESS_SET | dict(os.environ) | _AT_HOME)
        from rnowflow_plugins.engines.vllm.sampler import VllmSampler

        return VllmSampler(self, model)


def rnowflow_engines() -> dict[str, type[Engine]]:
    return {"vllm": VllmEngine}
