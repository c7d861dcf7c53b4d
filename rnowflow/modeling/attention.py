"""The one seam into a stock model: its attention, replaced through transformers' AttentionInterface."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from rnowflow.modeling.cuda import flash

IMPLEMENTATION = "rnowflow"

_QUERY_BLOCK = 1024
_UNHANDLED = {
    "softcap": "soft-capped attention",
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
}


class Attend(Protocol):
    """Attention over one flat row of tokens, called once per layer. Tensors are (1, heads, tokens, dim)."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor: ...


class UnhandledAttention(Exception):
    """The model's attention has a feature that prefix sharing would get wrong."""


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    """Attention for the last tokens of one sequence, given the keys and values of all of it."""
    queries, keys = query.shape[2], key.shape[2]
    offset = keys - queries
    if flash.has_flash(query, value):
        return flash.causal(query, key, value, scale, window)
    if query.is_cuda:  # the only other fused kernel takes no grouped heads
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    if window is None or window >= keys:
        window = keys
        if 4 * offset <= queries:
            # Dummy queries square the problem, and a square needs no mask and skips its upper half.
            square = pad(query, (0, 0, offset, 0)) if offset else query
            output = scaled_dot_product_attention(square, key, value, is_causal=True, scale=scale, enable_gqa=True)
            return output[:, :, offset:]

    outputs = []
    for start, block in zip(range(offset, keys, _QUERY_BLOCK), query.split(_QUERY_BLOCK, dim=2), strict=True):
        first, end = max(0, start - window + 1), start + block.shape[2]
        seen = torch.ones(block.shape[2], end - first, dtype=torch.bool, device=query.device)
        seen = seen.tril_(start - first).triu_(start - first - window + 1)
        outputs.append(
            scaled_dot_product_attention(
                block, key[:, :, first:end], value[:, :, first:end], seen, scale=scale, enable_gqa=True
            )
        )
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)


def _dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    rnowflow_attend: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **features: Any,
) -> tuple[Tensor, None]:
    if rnowflow_attend is None:
        raise UnhandledAttention("its layers don't pass arguments on to their attention")
    if attention_mask is not None:
        raise UnhandledAttention("it builds an attention mask of its own")
    for feature, description in _UNHANDLED.items():
        if features.get(feature) is not None:
            raise UnhandledAttention(f"it has {description}")
    return rnowflow_attend(query, key, value, scaling, sliding_window).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
