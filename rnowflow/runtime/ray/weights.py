"""Tensors as NumPy arrays, which Ray's object store shares between a node's processes without copying them."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def pack(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """As bytes, since NumPy has no bfloat16."""
    return {
        name: (one.dtype, one.shape, one.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
        for name, one in weights.items()
    }


def unpack(packed: Mapping[str, Any]) -> dict[str, Tensor]:
    with warnings.catch_warnings(action="ignore"):  # that the memory is read-only
        return {
            name: torch.from_numpy(data).view(dtype).view(shape) for name, (dtype, shape, data) in packed.items()
        }
