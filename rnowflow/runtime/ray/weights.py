"""Converts tensors to NumPy arrays, which a node's processes read from Ray's object store without a copy."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def pack(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return each tensor's dtype, shape and raw bytes, since NumPy has no bfloat16."""
    return {
        name: (weight.dtype, weight.shape, weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
        for name, weight in weights.items()
    }


def unpack(packed: Mapping[str, Any]) -> dict[str, Tensor]:
    with warnings.catch_warnings(action="ignore"):  # torch warns that the memory is read-only
        return {
            name: torch.from_numpy(data).view(dtype).view(shape) for name, (dtype, shape, data) in packed.items()
        }
