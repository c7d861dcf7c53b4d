"""Weights laid out for the few rows of a decoding step on a CPU, where reading them costs as much as the sums."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from rnowflow.modeling import Attend, Factors, GatedLayer, factors_of, has_onednn

_FEW_ROWS = 512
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
        self._a = torch.cat([a.T for a, _ in adapters], 1)
        self._b, self._adapted = torch.block_diag(*(b.T for _, b in adapters)), self._a.numel() > 0
        if self._halved is None and (self._adapted or not self._frozen or self._multiply is None):
            self._multiply = _prepacked(torch.cat([one.weight for one in layers]).addmm_(self._b.T, self._a.T))

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.unflatten(self.of_rows(inputs.flatten(0, -2)), 0, inputs.shape[:-1])

    def of_rows(self, rows: Tensor) -> Tensor:
        output: Tensor
        if self._halved:
            packed, unit = self._halved
            output = torch.ops.quantized.linear_dynamic_fp16.default(rows * unit, packed)
            if self._adapted:
                output.addmm_(rows.mm(self._a), self._b)
        else:
            assert self._multiply is not None
            output = self._multiply(rows)
        return output if self._bias is None else output.add_(self._bias)

    def _layers(self) -> list[Factors]:
        return [factors for one in self._linears if (factors := factors_of(one))]


class PackedLayer(GatedLayer):
    """In as few calls as can be. A long prefill has enough rows for the weights as they are."""

    def __init__(self, plain: GatedLayer) -> None:
        super().__init__(plain.layer, plain.scale, plain.window)
        self.products = [Packed(group) for group in self.linears]
        attention = self.layer.self_attn
        self._norms = _Norm(self.layer.input_layernorm), _Norm(self.layer.post_attention_layernorm)
        self._dim = attention.head_dim
        self._heads = [size // self._dim for size in self.products[0].sizes]
        self._head_norm = None
        if hasattr(attention, "q_norm"):
            norms = zip((attention.q_norm, attention.k_norm), self._heads, strict=False)
            self._head_norm = _Norm(attention.q_norm, torch.cat([one.weight.expand(n, -1) for one, n in norms]))

    def __call__(
        self, hidden: Tensor, *, position_embeddings: Sequence[Tensor], rnowflow_attend: Attend, **others: Any
    ) -> Tensor:
        if (count := hidden.shape[1]) > _FEW_ROWS:
            return super().__call__(
                hidden, position_embeddings=position_embeddings, rnowflow_attend=rnowflow_attend, **others
            )
        into_attention, out_of_attention, widen, narrow = self.products
        rows, (queries, keys, values) = hidden[0], self._heads
        heads = into_attention.of_rows(self._norms[0](rows)).view(1, count, -1, self._dim)
        turned, value = heads.split_with_sizes([queries + keys, values], 2)
        cos, sin = (one.unsqueeze(2) for one in position_embeddings)
        turned = self.rotated(self._head_norm(turned) if self._head_norm else turned, cos, sin)
        query, key = turned.transpose(1, 2).split_with_sizes([queries, keys], 1)
        attended = rnowflow_attend(query, key, value.transpose(1, 2), self.scale, self.window)
        rows = out_of_attention.of_rows(attended.transpose(1, 2).reshape(count, -1)).add_(rows)
        gate, up = widen.of_rows(self._norms[1](rows)).chunk(2, 1)
        return narrow.of_rows(silu(gate).mul_(up)).add_(rows).unsqueeze(0)


class _Norm:
    """An RMS norm, as `w * sqrt(n) * x / hypot(|x|, sqrt(n * epsilon))`."""

    def __init__(self, norm: Any, weight: Tensor | None = None) -> None:
        width = len(norm.weight)
        self._weight: Tensor = (norm.weight if weight is None else weight) * width**0.5
        self._floor: Tensor = torch.tensor((width * norm.variance_epsilon) ** 0.5)

    def __call__(self, rows: Tensor) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        return (rows * self._weight).div_(length.hypot_(self._floor))


def _adapter(layer: Factors) -> tuple[Tensor, Tensor]:
    """A, and B with the scale in it. A layer without an adapter has one of rank 0."""
    if layer.a is None or layer.b is None:
        return layer.weight[:0], layer.weight[:, :0]
    return layer.a, layer.b * layer.scale


def _in_half(weight: Tensor) -> tuple[Any, Tensor] | None:
    """For FBGEMM, scaled by a power of two to the top of float16's range, with the factor that undoes that."""
    if not weight.is_cpu or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return None
    low, high = weight.aminmax()
    unit = 2.0 ** (math.frexp(max(-low.item(), high.item()))[1] - _HALF_EXPONENT)
    if not all((part.half().float() - part).abs_().max() <= _NEGLIGIBLE for part in weight.div_(unit).split(1024)):
        return None
    with warnings.catch_warnings(action="ignore"):  # that torch's quantisation is moving elsewhere
        return torch.ops.quantized.linear_prepack_fp16(weight, None), torch.tensor(unit)


def _prepacked(weight: Tensor) -> Callable[[Tensor], Tensor]:
    if not has_onednn(weight):
        return partial(linear, weight=weight)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    return lambda rows: torch.ops.mkldnn._linear_pointwise.default(rows, packed, None, "none", [], "")
