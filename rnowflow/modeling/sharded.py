"""A policy whose weights FSDP2 spreads over several ranks.

An adapter is small, so every rank keeps all of it, and its gradient is summed once an update, not once a pass.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import PreTrainedModel

from rnowflow.modeling import lockstep
from rnowflow.modeling.deferred import reader_of, replace_parameters
from rnowflow.modeling.policy import ImageInputs, Policy, layers_of
from rnowflow.modeling.ranks import Ranks, local
from rnowflow.types import Segment


class ShardedPolicy(Policy):
    """A policy of which each rank holds a part. Every pass needs all ranks."""

    is_sharded = True

    def __init__(
        self,
        model: PreTrainedModel,
        image_inputs: ImageInputs | None,
        ranks: Ranks,
        device: torch.device,
        load_again: Callable[[], Self] | None,
    ) -> None:
        """`model` comes from `load_deferred`, and each rank reads only its own rows of the weights.

        `load_again` makes a second copy of a model that is trained in full. With an adapter it is None.
        """
        shard(model, ranks, device, keeps_trained=load_again is None)
        lockstep.guard(model)
        self._sharded: Any = model
        self._load_again = load_again
        super().__init__(model, image_inputs, ranks)

    def frozen_copy(self) -> Self:
        """FSDP's modules can't be copied, so twins take turns to put their adapters on the one model."""
        if self._load_again:
            return self._load_again()
        twin = copy.copy(self)
        twin._trained = {name: nn.Parameter(one.detach().clone(), False) for name, one in self._trained.items()}
        return twin

    def settle(self) -> None:
        self._sharded.reshard()
        if self._load_again is None:
            self._put_adapter_on()

    def states(self, segments: Sequence[Segment]) -> Tensor:
        if self._load_again is None:
            self._put_adapter_on()
        self._sharded.unshard()  # the embeddings and the head, which are also used outside the model's pass
        if self.shares_prefixes:
            return super().states(segments)
        # Each segment takes a pass, and every pass needs every rank.
        lockstep.check_peers()
        missing = max(self.ranks.collect(len(segments))) - len(segments)
        idle = [self._hidden(input_ids=self._row([0]))[:0] for _ in range(missing)]
        return torch.cat([*idle, super().states(segments)])

    def _put_adapter_on(self) -> None:
        for name, weight in self._trained.items():
            path, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(path), attribute, weight)


@torch.no_grad()
def shard(model: PreTrainedModel, ranks: Ranks, device: torch.device, *, keeps_trained: bool) -> None:
    """Shard the model while it is empty, then fill this rank's part a tensor at a time."""
    readers = {name: reader_of(tensor) for name, tensor in _tensors(model).items()}
    replace_parameters(model, lambda weight: torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
    # FSDP needs one dtype in a layer, so the few weights that a model keeps in float32 stay whole.
    dtype = model.dtype
    whole = {
        weight
        for weight in model.parameters()
        if weight.dtype != dtype or (keeps_trained and weight.requires_grad)
    }
    mesh = init_device_mesh(device.type, (ranks.size,))
    precision = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    for unit in (*layers_of(model.get_decoder()), model):
        fully_shard(
            unit, mesh=mesh, mp_policy=precision, ignored_params=whole, reshard_after_forward=unit is not model
        )
    model.to_empty(device=device)
    for name, tensor in _tensors(model).items():
        local(tensor).copy_(readers[name](ranks.own_rows(tensor)))


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers(remove_duplicate=False)))
