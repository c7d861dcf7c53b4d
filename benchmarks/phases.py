"""Breaks down a step's time with torch's profiler. Run as a module, it profiles the project that it is given."""

import asyncio
import json
import sys
import time
from collections import Counter
from collections.abc import Awaitable
from datetime import datetime
from pathlib import Path
from typing import Any

from benchmarks.measuring import Results, measure
from benchmarks.workloads import WORKLOADS

_KINDS = {
    "products": ("aten::mm", "aten::addmm_", "quantized::linear_dynamic_fp16", "mkldnn::_linear_pointwise"),
    "attention": (
        "aten::bmm",
        "aten::baddbmm_",
        "aten::_softmax",
        "aten::_scaled_dot_product_flash_attention_for_cpu",
        "aten::_scaled_dot_product_flash_attention_for_cpu_backward",
    ),
}


def profile(scratch: Path) -> Results:
    for name in ("short", "long"):
        for line in measure(__name__, WORKLOADS[name].write(scratch / f"profile-{name}")).output.splitlines():
            yield {"workload": name} | json.loads(line)


async def _profiled(phase: str, work: Awaitable[Any]) -> Any:
    import torch

    from rnowflow.modeling import compute

    profiler: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    await compute(profiler.start)
    started, result = time.perf_counter(), await work
    seconds, spent = time.perf_counter() - started, Counter[str]()
    await compute(profiler.stop)
    for event in profiler.profiler.kineto_results.events():
        spent[event.name()] += event.duration_ns()
    kinds = {kind: sum(spent[name] for name in names) / 1e9 for kind, names in _KINDS.items()}
    print(json.dumps({"phase": phase, "seconds": seconds, **kinds, "rest": seconds - sum(kinds.values())}))
    return result


async def _step(folder: Path) -> None:
    from rnowflow.learner.batch import make_batch
    from rnowflow.project.load import load_project
    from rnowflow.runtime.local import start_local
    from rnowflow.utils.tasks import gather

    project = await asyncio.to_thread(load_project, folder)
    data = project.settings.config.data
    async with start_local(project, datetime.now(), training=True) as workers:
        entries = (project.train[index] for index in range(data.batch_size))
        groups = await _profiled(
            "sample", gather(workers.episodes.group(entry, data.group_size, 1, 1.0) for entry in entries)
        )
        await _profiled("update", workers.learner.update(make_batch(project.settings.algorithm, groups), 1, 0))


if __name__ == "__main__":
    asyncio.run(_step(Path(sys.argv[1])))
