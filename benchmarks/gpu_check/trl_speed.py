"""Times TRL on the project of `speed`, with each sampling backend that is installed. The fastest one counts."""

import gc
import json
import math
import os
import sys
import traceback
from collections.abc import Iterator
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch

from benchmarks import trl_baseline
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.speed import peak_gib, write_project
from rnowflow.utils.privacy import LOOPBACK_INTERFACE

_GIB_PER_ROW = 4.5  # of the GPU's memory, for each sequence of a micro-batch


def candidates(job: Job) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each variant's TRL settings. The most reliable come first, as the deadline may cut off the rest."""
    # The Hub's kernels would have to be downloaded, so Liger's stand in for them.
    loading = {"dtype": "float32" if job.rehearsal else "bfloat16", "use_kernels": False}
    common: dict[str, Any] = {"generation_kwargs": None, "model_init_kwargs": loading}
    common |= {"use_cpu": job.rehearsal, "bf16": not job.rehearsal}
    yield "generate", common
    if not job.rehearsal and find_spec("liger_kernel"):
        common = common | {"use_liger_kernel": True}
    if not job.rehearsal and find_spec("vllm"):
        yield "vllm", common | {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 1024}
    cache = {"num_blocks": 16, "max_batch_tokens": 256} if job.rehearsal else {"max_memory_percent": 0.3}
    batching = {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": cache}
    yield "continuous batching", common | batching
    if common.get("use_liger_kernel"):
        yield "generate", common


def main(job: Job) -> None:
    # With several visible GPUs, transformers' Trainer would spread a batch over them all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE)
    project, best = write_project(job), math.inf
    rnowflow_step = json.loads(file.read_text())["step"] if (file := project / "rnowflow.json").exists() else None
    rows = 4 if job.rehearsal else 2 ** int(math.log2(max(1, torch.cuda.mem_get_info()[1] / 2**30 / _GIB_PER_ROW)))
    for sampling, settings in candidates(job):
        variant = {"sampling": sampling, "liger": "use_liger_kernel" in settings, "micro_batch": rows}
        try:
            measured = trl_baseline.train(project, rows, **settings)
        except Exception as error:
            traceback.print_exc()
            job.report(**variant, error=f"{type(error).__name__}: {error}"[:300])
        else:
            best = min(best, step := median(measured["steps"][1:]))
            result = {"step": step, "tokens": measured["tokens"], "peak_gib": peak_gib()}
            job.report(**variant, **result, best_step=best, speed_up=rnowflow_step and best / rnowflow_step)
        gc.collect()
        if not job.rehearsal:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    sys.exit(best == math.inf)


if __name__ == "__main__":
    main(Job.from_command_line())
