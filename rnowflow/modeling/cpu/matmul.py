"""Float32 matmuls on a CPU for frozen linear layers and their LoRA adapters, with a manual backward pass."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Factors(NamedTuple):
    """The weights of a linear layer that computes `x @ (weight + scale * b @ a).T + bias`.

    `weight` is (out, in). The LoRA matrices `a` and `b` are (rank, in) and (out, rank), or None without an
    adapter.
    """

    weight: Tensor
    bias: Tensor | None
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 0.0


def has_onednn(weight: Tensor) -> bool:
    """Return whether oneDNN can multiply by `weight`."""
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def matmul(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, add_to: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias`, added in place to `add_to` if that is given."""
    if _prefers_onednn() and has_onednn(weight) and len(inputs):
        result: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
        return result if add_to is None else add_to.add_(result)
    result = inputs @ weight.T if add_to is None else add_to.addmm_(inputs, weight.T)
    return result if bias is None else result.add_(bias)


def linear_forward(inputs: Tensor, layers: Sequence[Factors]) -> tuple[list[Tensor], Tensor | None]:
    """Apply several layers to the same (tokens, in) inputs.

    Return each layer's output, and the concatenated `inputs @ A.T` of their adapters, which `linear_backward`
    needs.
    """
    outputs = [matmul(inputs, layer.weight, layer.bias) for layer in layers]
    adapted = [(layer.a, layer.b, layer.scale, output) for layer, output in zip(layers, outputs, strict=True)]
    if not (adapted := [entry for entry in adapted if entry[0] is not None]):
        return outputs, None
    low_rank = inputs @ _stacked_a(layers).T
    for (_, b, scale, output), layer_low_rank in zip(adapted, low_rank.split(_lora_ranks(layers), 1), strict=True):
        assert b is not None
        output.addmm_(layer_low_rank, b.T, alpha=scale)
    return outputs, low_rank


def linear_backward(
    grads: Sequence[Tensor],
    inputs: Tensor,
    low_rank: Tensor | None,
    layers: Sequence[Factors],
    *,
    needs_input_grad: bool = True,
) -> tuple[Tensor | None, list[Tensor]]:
    """Return the gradient of the inputs, and the gradients of each adapter's A and B in turn."""
    grad_inputs, adapter_grads = None, list[Tensor]()
    if low_rank is not None:
        adapted = [
            (grad, layer.b, layer.scale) for grad, layer in zip(grads, layers, strict=True) if layer.b is not None
        ]
        grad_low_rank = torch.cat([(grad @ b).mul_(scale) for grad, b, scale in adapted], 1)
        parts = zip(
            adapted,
            (grad_low_rank.T @ inputs).split(_lora_ranks(layers)),
            low_rank.split(_lora_ranks(layers), 1),
            strict=True,
        )
        for (grad, _, scale), grad_a, layer_low_rank in parts:
            adapter_grads += grad_a, (layer_low_rank.T @ grad).mul_(scale).T
        grad_inputs = grad_low_rank @ _stacked_a(layers) if needs_input_grad else None
    for grad, layer in zip(grads, layers, strict=True) if needs_input_grad else ():
        grad_inputs = matmul(grad, layer.weight.T, add_to=grad_inputs)
    return grad_inputs, adapter_grads


def lora_weights(layers: Sequence[Factors]) -> list[Tensor]:
    """Return each adapter's A and B, in the order of `linear_backward`'s gradients."""
    return [matrix for layer in layers for matrix in (layer.a, layer.b) if matrix is not None]


def _stacked_a(layers: Sequence[Factors]) -> Tensor:
    matrices = [layer.a for layer in layers if layer.a is not None]
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices)


def _lora_ranks(layers: Sequence[Factors]) -> list[int]:
    return [len(layer.a) for layer in layers if layer.a is not None]


@cache
def _prefers_onednn() -> bool:
    """Return whether oneDNN beats MKL here. MKL is usually 10-20% faster, but uses no AVX-512 on AMD CPUs."""
    on_amd = bool(torch.cpu.get_capabilities().get("sse4a"))  # no Intel processor has it
    return on_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"
