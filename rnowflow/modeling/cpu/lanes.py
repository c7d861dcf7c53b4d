"""Runs two halves of a pass side by side on a CPU, each with half of the threads.

Threads that share each operation wait for each other at its end, and then for Python. Apart, they seldom wait.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rnowflow.modeling.tree import common_prefix
from rnowflow.types import Segment

Result = TypeVar("Result")
Read = Callable[[Sequence[Segment]], Tensor]

_LARGER_HALF = 0.58  # of the tokens: beyond it, the wait and the repeated prefix cost what the lanes save
_FEWEST_TOKENS = 256  # with fewer, reading the weights twice does
_LEAST_WIDTH = 256  # a narrower model spends its time in Python, which runs on one thread at a time
_HELPER = ThreadPoolExecutor(1, thread_name_prefix="rnowflow-lane")
_THREAD = threading.local()


def suit(width: int) -> bool:
    """Whether a model of this width gains by them, with the threads that torch has."""
    return width >= _LEAST_WIDTH and torch.get_num_threads() % 2 == 0


def run(read: Read, segments: Sequence[Segment], weights: Sequence[Tensor]) -> Tensor:
    """`read(segments)`, which has a row for each sampled token and is differentiable in `weights` alone."""
    if getattr(_THREAD, "in_lane", False) or not (halves := _halves([segment.tokens for segment in segments])):
        return read(segments)
    reads = [partial(read, [segments[at] for at in half]) for half in halves]
    rows = _apply(reads, *weights) if weights and torch.is_grad_enabled() else torch.cat(_both(reads))
    order = [at for half in halves for at in half]
    found = dict(zip(order, rows.split([len(segments[at].sampled) for at in order]), strict=True))
    return torch.cat([found[at] for at in range(len(segments))])


def _halves(sequences: Sequence[tuple[int, ...]]) -> tuple[list[int], list[int]] | None:
    """The most even cut of their prefix tree, if it is worth making."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    ordered = [sequences[at] for at in order]
    prefixes = list(map(common_prefix, [(), *ordered], ordered))
    *before, total = accumulate((len(one) - at for one, at in zip(ordered, prefixes, strict=True)), initial=0)
    larger = [max(first, total - first + prefix) for first, prefix in zip(before, prefixes, strict=True)]
    if total < _FEWEST_TOKENS or min(larger) > _LARGER_HALF * total:
        return None
    cut = larger.index(min(larger))
    return order[:cut], order[cut:]


def _both(works: Sequence[Callable[[], Result]], *, graph: bool = False) -> list[Result]:
    threads = torch.get_num_threads()

    def in_lane(work: Callable[[], Result]) -> Result:
        _THREAD.in_lane = True
        torch.get_num_threads()  # a thread's first use of torch would undo the next line
        torch.set_num_threads(max(1, threads // 2))
        with torch.set_grad_enabled(graph):
            return work()

    second = _HELPER.submit(in_lane, works[1])
    try:
        return [in_lane(works[0]), second.result()]
    finally:
        _THREAD.in_lane = False
        wait([second])
        torch.set_num_threads(threads)


class _Lanes(torch.autograd.Function):
    """Each half has a graph of its own, since autograd goes through a CPU's graph on one thread."""

    @staticmethod
    def forward(ctx: Any, reads: Sequence[Callable[[], Tensor]], *weights: Tensor) -> Tensor:
        halves, ctx.weights = _both(reads, graph=True), weights
        ctx.save_for_backward(*halves)
        return torch.cat(halves)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        halves = ctx.saved_tensors
        retained = torch._C._autograd._get_current_graph_task_keep_graph()
        back = partial(torch.autograd.grad, retain_graph=retained, allow_unused=True)
        pairs = zip(halves, grad.split(list(map(len, halves))), strict=True)
        first, second = _both([partial(back, half, ctx.weights, own) for half, own in pairs])
        return None, *(None if one is None else one + other for one, other in zip(first, second, strict=True))


_apply: Callable[..., Tensor] = _Lanes.apply
