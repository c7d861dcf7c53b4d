"""Variable-length flash attention, through the kernels that ship with torch. Nothing is compiled.

The operators are called directly, because attention that is computed in parts must pass a merged logsumexp to the
backward pass, and torch's public wrapper can't take one. Tensors are (tokens, heads, head_dim).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

_forward = torch.ops.aten._flash_attention_forward.default
_backward = torch.ops.aten._flash_attention_backward.default
_DROPOUT = 0.0


@dataclass(frozen=True, kw_only=True)
class Spans:
    """The layout of a variable-length attention call: span i of the queries attends to span i of the keys.

    The bounds are flash attention's `cu_seqlens`. Causal spans are aligned at their last tokens.
    """

    query_bounds: Tensor
    key_bounds: Tensor
    longest_query: int
    longest_key: int
    key_lengths: Tensor | None = None
    """If set, `key_bounds` only gives the spans' starts, in any order, and there is no backward pass."""
    causal: bool = False
    window: int | None = None

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], device: torch.device, **options: Any) -> Self:
        """Return the layout of consecutive spans with these lengths."""
        bounds = [list(accumulate(lengths, initial=0)) for lengths in (queries, keys)]
        query_bounds, key_bounds = torch.tensor(bounds, dtype=torch.int32, device=device)
        return cls(
            query_bounds=query_bounds,
            key_bounds=key_bounds,
            longest_query=max(queries),
            longest_key=max(keys),
            **options,
        )


def has_flash(query: Tensor, value: Tensor) -> bool:
    """Return whether the forward and backward kernels support these tensors' device, dtype and head size."""
    head_dim = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype == value.dtype == torch.bfloat16
        and head_dim == value.shape[-1]
        and head_dim % 8 == 0
        and (head_dim <= 192 or head_dim == 256)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.version.hip is None
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    """Compute `causal_attention` in one kernel. Tensors are (1, heads, tokens, head_dim) here."""
    inputs = (tensor.transpose(1, 2) for tensor in (query, key, value))
    layout = None, None, query.shape[2], key.shape[2], _DROPOUT, True
    output: Tensor = _forward(*inputs, *layout, False, scale=scale, **_window(window))[0]
    return output.transpose(1, 2)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return the output, and the logsumexp of each query's scores as (heads, tokens).

    A query that has no keys gets a logsumexp of +inf.
    """
    output, logsumexp, *_ = _forward(
        query,
        key,
        value,
        *_layout(spans),
        False,
        scale=scale,
        seqused_k=spans.key_lengths,
        **_window(spans.window),
    )
    return output, logsumexp


def flash_gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    spans: Spans,
    scale: float | None,
) -> Sequence[Tensor]:
    """Return these spans' part of the gradients, given the `output` and `logsumexp` of the whole attention."""
    dropout_state = query.new_empty(2, dtype=torch.uint64)
    gradients: Sequence[Tensor] = _backward(
        *(grad, query, key, value, output, logsumexp),
        *(*_layout(spans), dropout_state, dropout_state),
        scale=scale,
        **_window(spans.window),
    )
    return gradients


def _layout(spans: Spans) -> tuple[Tensor, Tensor, int, int, float, bool]:
    return spans.query_bounds, spans.key_bounds, spans.longest_query, spans.longest_key, _DROPOUT, spans.causal


def _window(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
