"""A model whose weights stay in their files until it is known which rows of them this rank needs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rnowflow.errors import Refused
from rnowflow.interfaces import ModelFamily

_READER = "rnowflow_reader"
_ALL = slice(None)


def load_deferred(family: ModelFamily, path: str, dtype: torch.dtype) -> PreTrainedModel:
    """Return a frozen model whose parameters take no memory. `reader_of` gives their values.

    They are views of a single number on the CPU, since peft would leave an adapter empty on the meta device.
    """
    model, read = family.stream_model(path, dtype)
    if getattr(model, "hf_quantizer", None):
        cause = f"{path} can't be sharded, because its weights stay quantised"
        raise Refused(cause, "use a copy of the model in bfloat16, or runtime.learner.replicas=1")
    replace_parameters(model, lambda weight: torch.zeros((), dtype=weight.dtype).expand(weight.shape))
    for name, weight in model.named_parameters():
        setattr(weight, _READER, partial(read, name))
    return model.requires_grad_(False)


def is_deferred(weight: Tensor) -> bool:
    return hasattr(weight, _READER)


def reader_of(tensor: Tensor) -> Callable[..., Tensor]:
    """Return a function that reads a tensor, deferred or not, or the slice of its rows that it is given."""
    values = tensor.detach()
    return getattr(tensor, _READER, lambda rows=_ALL: values if rows == _ALL else values[rows])


def add_when_read(weight: Tensor, update: Callable[[], Tensor]) -> None:
    read = reader_of(weight)
    setattr(weight, _READER, lambda rows=_ALL: read(rows) + update()[rows].to(weight.dtype))


def replace_parameters(model: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter by what `make` gives for it. Tied parameters stay tied."""
    made = {weight: nn.Parameter(make(weight), weight.requires_grad) for weight in model.parameters()}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, made[weight])
