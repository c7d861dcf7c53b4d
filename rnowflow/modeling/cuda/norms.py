"""RMS norms as one kernel instead of eight, which also spares their float32 activations."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm


def fuse_norms(model: nn.Module) -> None:
    """Replace the forward pass of each norm whose class proves to compute the textbook formula."""
    textbook: dict[type, bool] = {}
    for norm in model.modules():
        weight = getattr(norm, "weight", None)
        if type(norm).__name__.endswith("RMSNorm") and hasattr(norm, "variance_epsilon") and weight is not None:
            if type(norm) not in textbook:
                textbook[type(norm)] = _is_textbook(norm)
            if textbook[type(norm)] and weight.dim() == 1:
                vars(norm)["forward"] = partial(_forward, norm)


def _forward(norm: Any, inputs: Tensor, *others: Any, **options: Any) -> Tensor:
    if others or options or inputs.dtype != norm.weight.dtype:
        return type(norm).forward(norm, inputs, *others, **options)  # type: ignore[no-any-return]
    return rms_norm(inputs, norm.weight.shape, norm.weight, norm.variance_epsilon)


@torch.no_grad()
def _is_textbook(norm: Any) -> bool:
    twin, noise = copy.copy(norm), torch.Generator().manual_seed(0)
    twin._parameters = norm._parameters | {"weight": torch.randn(norm.weight.shape, generator=noise)}
    inputs = torch.randn(2, *twin.weight.shape, generator=noise)
    inputs[1] *= twin.variance_epsilon**0.5  # small enough to show where the epsilon goes
    try:
        return torch.allclose(twin.forward(inputs), _forward(twin, inputs), rtol=1e-4, atol=1e-6)
    except (TypeError, RuntimeError):  # it wants other arguments, or another shape
        return False
