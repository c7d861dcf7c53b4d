"""Variable-length flash attention, through the kernels that ship with torch. Nothing is compiled.

The operators are called directly because torch's public wrapper can't take a log-sum-exp back into the
backward pass, and attention that is computed in parts needs that. Tensors are (tokens, heads, dim).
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
    """Run i of the queries attends to run i of the keys. Causal runs are aligned at their ends."""

    query_bounds: Tensor
    key_bounds: Tensor
    longest_query: int
    longest_key: int
    key_lengths: Tensor | None = None
    """With these, `key_bounds` only says where runs start, in any order. There is then no backward pass."""
    causal: bool = False
    window: int | None = None

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], device: torch.device, **options: Any) -> Self:
        """Runs of these lengths, end to end."""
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
    """Whether the kernels take heads like these, forward and backward."""
    dim = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype == value.dtype == torch.bfloat16
        and dim == value.shape[-1]
        and dim % 8 == 0
        and (dim <= 192 or dim == 256)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.version.hip is None
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    """`causal_attention` in one kernel, and with its layout of tensors."""
    inputs = (x.transpose(1, 2) for x in (query, key, value))
    runs = None, None, query.shape[2], key.shape[2], _DROPOUT, True
    output: Tensor = _forward(*inputs, *runs, False, scale=scale, **_window(window))[0]
    return output.transpose(1, 2)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each softmax's denominator as (heads, tokens). Without keys that is +inf."""
    output, mass, *_ = _forward(
        query, key, value, *_runs(spans), False, scale=scale, seqused_k=spans.key_lengths, **_window(spans.window)
    )
    return output, mass


def flash_gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    mass: Tensor,
    spans: Spans,
    scale: float | None,
) -> Sequence[Tensor]:
    """These spans' share of the gradients, given the `output` and `mass` of the whole attention."""
    dropout_state = query.new_empty(2, dtype=torch.uint64)
    gradients: Sequence[Tensor] = _backward(
        *(grad, query, key, value, output, mass),
        *(*_runs(spans), dropout_state, dropout_state),
        scale=scale,
        **_window(spans.window),
    )
    return gradients


def _runs(spans: Spans) -> tuple[Tensor, Tensor, int, int, float, bool]:
    return spans.query_bounds, spans.key_bounds, spans.longest_query, spans.longest_key, _DROPOUT, spans.causal


def _window(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
