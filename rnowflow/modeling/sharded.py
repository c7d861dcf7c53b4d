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

from rnowflow.errors import Refused
from rnowflow.modeling.policy import ImageInputs, Policy, layers_of
from rnowflow.modeling.ranks import Ranks, is_sharded
from rnowflow.types import Segment


class ShardedPolicy(Policy):
    def __init__(
        self,
        model: PreTrainedModel,
        image_inputs: ImageInputs | None,
        ranks: Ranks,
        device: torch.device,
        load_again: Callable[[], Self] | None,
    ) -> None:
        """The leader's `model` is in host memory, and the others' on the meta device.

        `load_again` makes a second copy of a model that is trained in full. With an adapter it is None.
        """
        _shard(model, ranks, device, keeps_trained=load_again is None)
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
        missing = max(self.ranks.collect(len(segments))) - len(segments)
        idle = [self._hidden(input_ids=self._row([0]))[:0] for _ in range(missing)]
        return torch.cat([*idle, super().states(segments)])

    def _put_adapter_on(self) -> None:
        for name, weight in self._trained.items():
            path, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(path), attribute, weight)


def _shard(model: PreTrainedModel, ranks: Ranks, device: torch.device, *, keeps_trained: bool) -> None:
    """A layer at a time, so that no device ever holds more than its share and one layer."""
    dtypes = _leaders_dtypes(model, ranks)
    names = {id(tensor): name for name, tensor in _tensors(model).items()}
    mesh = init_device_mesh(device.type, (ranks.size,))
    precision = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    arrived: dict[str, Tensor] = {}
    done: set[nn.Module] = set()
    for unit in (*layers_of(model.get_decoder()), model):
        for module in (module for module in unit.modules() if module not in done):
            own = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
            for attribute, tensor in own:
                if (name := names[id(tensor)]) not in arrived:  # or else it is tied to one that has
                    whole = ranks.from_leader(tensor.to(dtypes[name]), device)
                    is_weight = isinstance(tensor, nn.Parameter)
                    arrived[name] = nn.Parameter(whole, tensor.requires_grad) if is_weight else whole
                setattr(module, attribute, arrived[name])
        done.update(unit.modules())
        arrived.clear()
        kept = {one for one in unit.parameters() if keeps_trained and one.requires_grad and not is_sharded(one)}
        fully_shard(
            unit, mesh=mesh, mp_policy=precision, ignored_params=kept, reshard_after_forward=unit is not model
        )


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))


def _leaders_dtypes(model: nn.Module, ranks: Ranks) -> dict[str, torch.dtype]:
    """Loading keeps some tensors in float32, which a model built from its config alone may not."""
    layouts = ranks.collect({name: (one.shape, one.dtype) for name, one in _tensors(model).items()})
    shapes = [{name: shape for name, (shape, _) in layout.items()} for layout in layouts]
    if any(one != shapes[0] for one in shapes):
        cause = "this model can't be sharded: loading it changes its layers, as it does in a quantised one"
        raise Refused(cause, "use a copy in bfloat16, or runtime.learner.replicas=1")
    return {name: dtype for name, (_, dtype) in layouts[0].items()}
