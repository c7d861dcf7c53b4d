"""Lets all ranks of a sharded model abandon a pass together when one of them runs out of memory.

FSDP's ranks wait for each other in every layer, so a rank that simply raised would deadlock the others. Before
each collective, the ranks therefore all-reduce a failure flag on the CPU. A rank that has run out of memory sets
the flag from its exception handler, and that all-reduce pairs with the other ranks' next one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import distributed, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from rnowflow.errors import Failed

_guarded: WeakSet[Any] = WeakSet()


class PeerOutOfMemory(Exception):
    """Another rank has run out of memory, so this one must leave the pass too."""


def guard(model: nn.Module) -> None:
    """Make each of a sharded model's collectives check the failure flag first."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_custom_all_gather(_AllGather())
            module.set_custom_reduce_scatter(_ReduceScatter())
    _guarded.add(model)


def check_peers() -> None:
    """Raise PeerOutOfMemory if another rank has failed. Call this before any other collective inside a pass."""
    if _any_rank(failed=False):
        raise PeerOutOfMemory


@contextmanager
def fail_together() -> Iterator[None]:
    """Make the block succeed on all ranks or on none. After a failure, the models are reset for another pass."""
    try:
        yield
        check_peers()
    except (torch.OutOfMemoryError, PeerOutOfMemory) as error:
        if isinstance(error, torch.OutOfMemoryError):
            _any_rank(failed=True)
        for model in _guarded:
            _reset(model)
        raise


def _any_rank(*, failed: bool) -> bool:
    flag = torch.tensor(int(failed))
    distributed.all_reduce(flag, distributed.ReduceOp.MAX)
    return bool(flag)


def _reset(model: Any) -> None:
    if not hasattr(model, "reset_iter_state"):
        raise Failed(
            f"a learner ran out of memory, and torch {torch.__version__} can't start a sharded pass again\n"
            "  fix: upgrade torch to 2.13 or later, or lower trainer.micro_batch_tokens"
        )
    model.zero_grad()  # FSDP would keep the partial gradients of the layers that are unsharded
    model.reset_iter_state()
    model.zero_grad()


class _AllGather(DefaultAllGather):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        check_peers()
        return super().__call__(*args, **kwargs)


class _ReduceScatter(DefaultReduceScatter):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        check_peers()
        return super().__call__(*args, **kwargs)
