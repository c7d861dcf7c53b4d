"""Runs each RMS norm as one kernel instead of eight, which also avoids saving their float32 activations."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm


def fuse_norms(model: nn.Module) -> None:
    """Replace the forward pass of each RMS norm whose class is shown, by a probe, to use the standard formula."""
    standard: dict[type, bool] = {}
    for norm in model.modules():
        weight = getattr(norm, "weight", None)
        if type(norm).__name__.endswith("RMSNorm") and hasattr(norm, "variance_epsilon") and weight is not None:
            if type(norm) not in standard:
                standard[type(norm)] = _is_standard(norm)
            if standard[type(norm)] and weight.dim() == 1:
                vars(norm)["forward"] = partial(_forward, norm)


def _forward(norm: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or inputs.dtype != norm.weight.dtype:
        return type(norm).forward(norm, inputs, *args, **kwargs)  # type: ignore[no-any-return]
    return rms_norm(inputs, norm.weight.shape, norm.weight, norm.variance_epsilon)


@torch.no_grad()
def _is_standard(norm: Any) -> bool:
    probe, rng = copy.copy(norm), torch.Generator().manual_seed(0)
    probe._parameters = norm._parameters | {"weight": torch.randn(norm.weight.shape, generator=rng)}
    inputs = torch.randn(2, *probe.weight.shape, generator=rng)
    inputs[1] *= probe.variance_epsilon**0.5  # small enough to show where the epsilon goes
    try:
        return torch.allclose(probe.forward(inputs), _forward(probe, inputs), rtol=1e-4, atol=1e-6)
    except (TypeError, RuntimeError):  # it wants other arguments, or another shape
        return False
