"""The device: how much of it there is, and the one thread that computes on it."""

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

# Every thread that runs torch gets an OpenMP team of its own, and two teams fight over the cores.
_THREAD = ThreadPoolExecutor(1, thread_name_prefix="rnowflow-compute")
_TURNS: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()
_TORCHS_THREADS = torch.get_num_threads()  # asked later, it would be the setting of an earlier run


async def compute(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Run model work on the compute thread, leaving the event loop free for rewards and signals."""
    return await asyncio.wrap_future(_THREAD.submit(function, *args, **kwargs))


def turn_to_compute() -> asyncio.Lock:
    """A sampler holds it while it has work, or a learner's long passes would come between all its tokens."""
    return _TURNS.setdefault(asyncio.get_running_loop(), asyncio.Lock())


def prepare_gpu(device: torch.device) -> None:
    # cuDNN's attention plans each new length for a tenth of a second, and here nearly every length is new.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Gives autograd's thread its CUDA context. If a matrix product comes first there, torch prints a warning.
    with torch.enable_grad():
        torch.ones((), device=device, requires_grad=True).exp().backward()


def usable_threads() -> int:
    """torch's own choice, lowered to this process's share of the machine."""
    return usable_cores(_TORCHS_THREADS)


def make_memory_returnable() -> None:
    """Call it before loading a model on a GPU that an engine with its own allocator will share.

    torch gives back only segments that are wholly free, and transformers loads a model into a single one, which
    one small tensor would then keep. Expandable segments are given back page by page.
    """
    given = os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or ""
    if "expandable_segments" not in given:
        torch._C._accelerator_setAllocatorSettings(f"{given},expandable_segments:True".lstrip(","))


def release_memory() -> None:
    """Give back what torch has cached, for a process or an engine that shares the GPU."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def total_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else host_memory()


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still allocate."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    own = psutil.Process().memory_info()
    anonymous = own.rss - getattr(own, "shared", 0)  # mapped files can be dropped, so they don't count
    return int(min(psutil.virtual_memory().available, total_memory(device) - anonymous))
