"""Loads a model lazily: its weights stay in their files until a rank knows which rows of them it needs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rnowflow.errors import Refused
from rnowflow.interfaces import ModelFamily

_READER = "rnowflow_reader"
_ALL_ROWS = slice(None)


def load_deferred(family: ModelFamily, path: str, dtype: torch.dtype) -> PreTrainedModel:
    """Return a frozen model whose parameters take no memory. `reader_of` gives their values.

    Each parameter is a view of a single number on the CPU, since peft would leave an adapter uninitialised on the
    meta device.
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
    """Return a function that reads a tensor, deferred or not. It takes an optional slice of rows."""
    values = tensor.detach()
    return getattr(tensor, _READER, lambda rows=_ALL_ROWS: values if rows == _ALL_ROWS else values[rows])


def add_when_read(weight: Tensor, update: Callable[[], Tensor]) -> None:
    """Add `update()` to a deferred weight each time it is read."""
    read = reader_of(weight)
    setattr(weight, _READER, lambda rows=_ALL_ROWS: read(rows) + update()[rows].to(weight.dtype))


def replace_parameters(model: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter with `make(parameter)`. Tied parameters stay tied."""
    replacements = {weight: nn.Parameter(make(weight), weight.requires_grad) for weight in model.parameters()}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, replacements[weight])
