"""Weights laid out for the few rows of a decoding step on a CPU, where reading them costs as much as the sums."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from rnowflow.modeling import Factors, GatedLayer, factors_of, has_onednn

_FEW_ROWS = 128
_HALF_EXPONENT = 14
_NEGLIGIBLE = 2.0**-16  # beside 2**14, it is a sixtieth of float32's own rounding


class Packed:
    """Linear layers that read the same rows, as one product.

    Most checkpoints were saved in 16 bits. Their frozen weights are then held in float16, which loses nothing and
    halves what is read, while the arithmetic stays float32. Otherwise the adapter is merged into a float32 copy.
    """

    def __init__(self, linears: Sequence[Any], *, frozen: bool = True) -> None:
        self._linears = linears
        layers = self._layers()
        self.sizes = [len(one.weight) for one in layers]
        self._halved = _in_half(torch.cat([one.weight for one in layers])) if frozen else None
        self._frozen = frozen
        self._multiply: Callable[[Tensor], Tensor] | None = None
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        layers = self._layers()
        biases = [one.weight.new_zeros(len(one.weight)) if one.bias is None else one.bias for one in layers]
        self._bias = torch.cat(biases) if any(one.bias is not None for one in layers) else None
        adapters = [_adapter(one) for one in layers]
        self._a, self._b = torch.cat([a for a, _ in adapters]).T, torch.block_diag(*(b.T for _, b in adapters))
        if self._halved is None and (len(self._b) or not self._frozen or self._multiply is None):
            self._multiply = _prepacked(torch.cat([one.weight for one in layers]).addmm_(self._b.T, self._a.T))

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        if self._halved:
            packed, unit = self._halved
            output = torch.ops.quantized.linear_dynamic_fp16.default(rows, packed)
            output = output.addmm_(rows @ self._a, self._b, beta=unit) if len(self._b) else output.mul_(unit)
        else:
            assert self._multiply is not None
            output = self._multiply(rows)
        return (output if self._bias is None else output.add_(self._bias)).unflatten(0, inputs.shape[:-1])  # type: ignore[no-any-return]

    def _layers(self) -> list[Factors]:
        return [factors for one in self._linears if (factors := factors_of(one))]


class PackedLayer(GatedLayer):
    """A prefill has enough rows for the weights as they are."""

    def __init__(self, plain: GatedLayer) -> None:
        super().__init__(plain.layer, plain.scale, plain.window)
        self.products = [Packed(group) for group in self.linears]

    def into_attention(self, rows: Tensor) -> Sequence[Tensor]:
        if len(rows) > _FEW_ROWS:
            return super().into_attention(rows)
        together = self.products[0](self.normalised(rows, self.layer.input_layernorm))
        return together.split_with_sizes(self.products[0].sizes, 1)

    def out_of_attention(self, rows: Tensor) -> Tensor:
        return super().out_of_attention(rows) if len(rows) > _FEW_ROWS else self.products[1](rows)

    def feed_forward(self, rows: Tensor) -> Tensor:
        if len(rows) > _FEW_ROWS:
            return super().feed_forward(rows)
        gate, up = self.products[2](self.normalised(rows, self.layer.post_attention_layernorm)).chunk(2, 1)
        return self.products[3](silu(gate).mul_(up)).add_(rows)


def _adapter(layer: Factors) -> tuple[Tensor, Tensor]:
    """A, and B with the scale in it. A layer without an adapter has one of rank 0."""
    if layer.a is None or layer.b is None:
        return layer.weight[:0], layer.weight[:, :0]
    return layer.a, layer.b * layer.scale


def _in_half(weight: Tensor) -> tuple[Any, float] | None:
    """For FBGEMM, scaled by a power of two to the top of float16's range, with the factor that undoes that."""
    if not weight.is_cpu or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return None
    low, high = weight.aminmax()
    unit = 2.0 ** (math.frexp(max(-low.item(), high.item()))[1] - _HALF_EXPONENT)
    if not all((part.half().float() - part).abs_().max() <= _NEGLIGIBLE for part in weight.div_(unit).split(1024)):
        return None
    with warnings.catch_warnings(action="ignore"):  # that torch's quantisation is moving elsewhere
        return torch.ops.quantized.linear_prepack_fp16(weight, None), unit


def _prepacked(weight: Tensor) -> Callable[[Tensor], Tensor]:
    if not has_onednn(weight):
        return partial(linear, weight=weight)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    return lambda rows: torch.ops.mkldnn._linear_pointwise.default(rows, packed, None, "none", [], "")
