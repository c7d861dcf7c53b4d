"""Float32 products on a CPU with frozen weights and their adapters, forward and backward, without autograd."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Factors(NamedTuple):
    """A layer that computes `x @ (weight + scale * b @ a).T + bias`."""

    weight: Tensor
    bias: Tensor | None
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 0.0


def has_onednn(weight: Tensor) -> bool:
    """Whether oneDNN can multiply by `weight`."""
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None, onto: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`, added in place `onto` a tensor if one is given."""
    if _prefers_onednn() and has_onednn(weight) and len(rows):
        result: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
        return result if onto is None else onto.add_(result)
    result = rows @ weight.T if onto is None else onto.addmm_(rows, weight.T)
    return result if bias is None else result.add_(bias)


def project(rows: Tensor, layers: Sequence[Factors]) -> tuple[list[Tensor], Tensor | None]:
    """Each layer's output for the same rows, and the adapters' inner values, which `project_back` needs."""
    outputs = [product(rows, layer.weight, layer.bias) for layer in layers]
    adapted = [(layer.a, layer.b, layer.scale, output) for layer, output in zip(layers, outputs, strict=True)]
    if not (adapted := [one for one in adapted if one[0] is not None]):
        return outputs, None
    low = rows @ _stacked_a(layers).T
    for (_, b, scale, output), own in zip(adapted, low.split(_ranks(layers), 1), strict=True):
        assert b is not None
        output.addmm_(own, b.T, alpha=scale)
    return outputs, low


def project_back(
    grads: Sequence[Tensor], rows: Tensor, low: Tensor | None, layers: Sequence[Factors], *, to_rows: bool = True
) -> tuple[Tensor | None, list[Tensor]]:
    """The gradient of the rows, and those of each adapter's A and B in turn."""
    grad_rows, of_adapters = None, list[Tensor]()
    if low is not None:
        adapted = [(grad, one.b, one.scale) for grad, one in zip(grads, layers, strict=True) if one.b is not None]
        grad_low = torch.cat([(grad @ b).mul_(scale) for grad, b, scale in adapted], 1)
        parts = zip(adapted, (grad_low.T @ rows).split(_ranks(layers)), low.split(_ranks(layers), 1), strict=True)
        for (grad, _, scale), grad_a, own in parts:
            of_adapters += grad_a, (own.T @ grad).mul_(scale).T
        grad_rows = grad_low @ _stacked_a(layers) if to_rows else None
    for grad, layer in zip(grads, layers, strict=True) if to_rows else ():
        grad_rows = product(grad, layer.weight.T, onto=grad_rows)
    return grad_rows, of_adapters


def adapters_of(layers: Sequence[Factors]) -> list[Tensor]:
    """In the order of `project_back`'s gradients."""
    return [one for layer in layers for one in (layer.a, layer.b) if one is not None]


def _stacked_a(layers: Sequence[Factors]) -> Tensor:
    found = [layer.a for layer in layers if layer.a is not None]
    return found[0] if len(found) == 1 else torch.cat(found)


def _ranks(layers: Sequence[Factors]) -> list[int]:
    return [len(layer.a) for layer in layers if layer.a is not None]


@cache
def _prefers_onednn() -> bool:
    """torch's usual library, MKL, is a tenth to a fifth faster, but uses no AVX-512 on AMD's processors."""
    on_amd = bool(torch.cpu.get_capabilities().get("sse4a"))  # no Intel processor has it
    return on_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"
