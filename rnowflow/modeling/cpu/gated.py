"""Llama's decoder layer on a CPU, in a few fused steps that keep two fifths of the stock layer's activations.

The modules and their weights stay as they are. Only the layer's forward pass is replaced.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import silu

from rnowflow.modeling.attention import Attend, causal_attention
from rnowflow.modeling.cpu.products import Factors, adapters_of, project, project_back
from rnowflow.modeling.linear import factors_of

_CLASSES = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


class GatedLayer:
    """Stands in for a layer's `forward`. An engine may extend it with products of its own."""

    def __init__(self, layer: Any, scale: float | None, window: int | None) -> None:
        self.layer, self.scale, self.window = layer, scale, window

    @property
    def linears(self) -> tuple[list[Any], ...]:
        """Those that read the same rows are together: into attention, out of it, into the MLP, out of it."""
        attention, mlp = self.layer.self_attn, self.layer.mlp
        into_attention = [attention.q_proj, attention.k_proj, attention.v_proj]
        return into_attention, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]

    def __call__(
        self,
        hidden: Tensor,
        *,
        position_embeddings: Sequence[Tensor],
        rnowflow_attend: Attend,
        rnowflow_read: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """`rnowflow_read` lists the rows that the head reads. The last layer leaves the others unfinished."""
        attention, rows = self.layer.self_attn, hidden[0]
        query, key, value = (one.unflatten(1, (-1, attention.head_dim)) for one in self.into_attention(rows))
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm(query), attention.k_norm(key)
        cos, sin = (one[0, :, None] for one in position_embeddings)
        rotate = _rotate if query.requires_grad or key.requires_grad else self.rotated
        query, key, value = (
            one.transpose(0, 1)[None] for one in (rotate(query, cos, sin), rotate(key, cos, sin), value)
        )
        attended = rnowflow_attend(query, key, value, self.scale, self.window)[0].transpose(0, 1).flatten(1)
        if rnowflow_read is None or attention.layer_idx + 1 < attention.config.num_hidden_layers:
            return self.feed_forward(self.out_of_attention(attended).add_(rows))[None]
        read = rnowflow_read.unique()
        attended, own = attended.index_select(0, read), rows.index_select(0, read)
        return rows.index_copy(0, read, self.feed_forward(self.out_of_attention(attended).add_(own)))[None]

    def into_attention(self, rows: Tensor) -> Sequence[Tensor]:
        """The queries, keys and values of the normalised rows."""
        layers = self._factors(0)
        return _project(rows, self.layer.input_layernorm, layers, *adapters_of(layers))

    def out_of_attention(self, rows: Tensor) -> Tensor:
        layers = self._factors(1)
        return _project(rows, None, layers, *adapters_of(layers))[0]

    def feed_forward(self, rows: Tensor) -> Tensor:
        """With its norm before it, and the residual added."""
        layers = [*self._factors(2), *self._factors(3)]
        return _feed_forward(rows, self.layer.post_attention_layernorm, layers, *adapters_of(layers))

    @staticmethod
    def rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
        """With the rotary embedding, and without autograd."""
        result, sin = heads * cos, sin.chunk(2, -1)[0]  # its halves are equal
        (first, second), (onto_first, onto_second) = heads.chunk(2, -1), result.chunk(2, -1)
        onto_first.addcmul_(second, sin, value=-direction)
        onto_second.addcmul_(first, sin, value=direction)
        return result

    @staticmethod
    def normalised(rows: Tensor, norm: Any) -> Tensor:
        return (rows * _inverse_size(rows, norm)).mul_(norm.weight)

    def _factors(self, group: int) -> list[Factors]:
        return [factors for linear in self.linears[group] if (factors := factors_of(linear))]


def fuse_gated_layers(layers: Sequence[nn.Module], run: Callable[[Attend], Tensor]) -> bool:
    """`run` gives the model's output for a few tokens, which must stay the same."""
    if not (layers and all(map(_suits, layers))):
        return False
    settings = []

    def noting(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        settings.append((scale, window))
        return causal_attention(query, key, value, scale, window)

    expected = run(noting)
    for layer, (scale, window) in zip(layers, settings, strict=True):
        vars(layer)["forward"] = GatedLayer(layer, scale, window)
    if not (agrees := bool((run(causal_attention) - expected).norm() <= 1e-4 * expected.norm())):
        for layer in layers:
            del vars(layer)["forward"]
    return agrees


def _suits(layer: Any) -> bool:
    if type(layer).__name__.removeprefix("FSDP") not in _CLASSES or layer.mlp.config.hidden_act != "silu":
        return False
    linears = [factors_of(one) for group in GatedLayer(layer, None, None).linears for one in group]
    others = [one for name, one in layer.named_parameters() if ".lora_" not in name]
    return all(linears) and all(
        one.is_cpu and one.dtype == torch.float32 and not one.requires_grad for one in others
    )


class _Project(torch.autograd.Function):
    """An optional norm, and layers that read its output, which is computed again instead of kept."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, norm: Any, layers: Sequence[Factors], *_: Tensor) -> tuple[Tensor, ...]:
        outputs, low = project(GatedLayer.normalised(rows, norm) if norm else rows, layers)
        ctx.norm, ctx.norm_weight, ctx.layers = norm, norm and norm.weight, layers
        ctx.save_for_backward(rows, low)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, low = ctx.saved_tensors
        grad_rows, of_adapters = _back_through(ctx, [one.contiguous() for one in grads], rows, low, ctx.layers)
        return grad_rows, None, None, *of_adapters


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, norm: Any, layers: Sequence[Factors], *_: Tensor) -> Tensor:
        (gate, up), low = project(GatedLayer.normalised(rows, norm), layers[:2])
        (output,), inner_low = project(silu(gate).mul_(up), layers[2:])
        ctx.norm, ctx.norm_weight, ctx.layers = norm, norm.weight, layers
        ctx.save_for_backward(rows, low, gate, up, inner_low)
        return output.add_(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, low, gate, up, inner_low = ctx.saved_tensors
        opened, grad = silu(gate), grad.contiguous()
        inner = opened * up
        grad_inner, of_last = project_back([grad], inner, inner_low, ctx.layers[2:])
        assert grad_inner is not None
        grad_up = opened.mul_(grad_inner)
        grad_gate = torch.ops.aten.silu_backward.grad_input(grad_inner.mul_(up), gate, grad_input=inner)
        grad_rows, of_first = _back_through(ctx, [grad_gate, grad_up], rows, low, ctx.layers[:2])
        return None if grad_rows is None else grad_rows.add_(grad), None, None, *of_first, *of_last


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return GatedLayer.rotated(heads, cos, sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return GatedLayer.rotated(grad, cos, sin, -1), None, None


_project: Callable[..., tuple[Tensor, ...]] = _Project.apply
_feed_forward: Callable[..., Tensor] = _FeedForward.apply
_rotate: Callable[..., Tensor] = _Rotate.apply


def _inverse_size(rows: Tensor, norm: Any) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return length.square_().div_(rows.shape[1]).add_(norm.variance_epsilon).rsqrt_()


def _back_through(
    ctx: Any, grads: Sequence[Tensor], rows: Tensor, low: Tensor | None, layers: Sequence[Factors]
) -> tuple[Tensor | None, list[Tensor]]:
    """The layers, and then the norm before them."""
    if ctx.norm is None:
        return project_back(grads, rows, low, layers, to_rows=ctx.needs_input_grad[0])
    unit = rows * (inverse := _inverse_size(rows, ctx.norm))
    grad, of_adapters = project_back(grads, unit * ctx.norm_weight, low, layers, to_rows=ctx.needs_input_grad[0])
    if grad is not None:
        along = torch.linalg.vecdot(grad.mul_(ctx.norm_weight), unit)[:, None]
        grad.addcmul_(unit, along, value=-1 / rows.shape[1]).mul_(inverse)
    return grad, of_adapters
