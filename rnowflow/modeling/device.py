"""The device's memory, and the single thread that runs all model work."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import psutil
import torch

from rnowflow.utils.machine import host_memory, usable_cores

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Every thread that runs torch gets its own OpenMP thread pool, and two pools would compete for the cores.
_COMPUTE_THREAD = ThreadPoolExecutor(1, thread_name_prefix="rnowflow-compute")
_LOCKS: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()
_DEFAULT_THREADS = torch.get_num_threads()  # read at import, before any run has changed it


async def compute(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Run model work on the compute thread, leaving the event loop free for rewards and signals."""
    return await asyncio.wrap_future(_COMPUTE_THREAD.submit(function, *args, **kwargs))


def turn_to_compute() -> asyncio.Lock:
    """Return the lock that gives one worker the compute thread.

    A sampler holds it while it has work. Otherwise a learner's long passes would run between all its decode steps.
    """
    return _LOCKS.setdefault(asyncio.get_running_loop(), asyncio.Lock())


def prepare_gpu(device: torch.device) -> None:
    # cuDNN's attention spends 0.1 s on planning each new sequence length, and here nearly every length is new.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Give autograd's thread a CUDA context. If its first operation were a matmul, torch would print a warning.
    with torch.enable_grad():
        torch.ones((), device=device, requires_grad=True).exp().backward()


def usable_threads() -> int:
    """Return torch's default thread count, lowered to this process's share of the machine."""
    return usable_cores(_DEFAULT_THREADS)


def make_memory_returnable() -> None:
    """Turn on expandable segments. Call this before loading a model on a GPU that a standalone engine will share.

    torch releases only segments that are wholly free, and transformers loads a model into a single segment, which
    one small tensor would then pin. Expandable segments are released page by page.
    """
    settings = os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or ""
    if "expandable_segments" not in settings:
        torch._C._accelerator_setAllocatorSettings(f"{settings},expandable_segments:True".lstrip(","))


def release_memory() -> None:
    """Release torch's cached GPU memory, for another process or engine that shares the GPU."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def total_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else host_memory()


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on the device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    process = psutil.Process().memory_info()
    anonymous = process.rss - getattr(process, "shared", 0)  # mapped files can be dropped, so they don't count
    return int(min(psutil.virtual_memory().available, total_memory(device) - anonymous))
