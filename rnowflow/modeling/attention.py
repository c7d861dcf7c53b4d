"""Replaces a stock model's attention through transformers' AttentionInterface. Prefix sharing needs no more."""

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
    """An attention function over one packed sequence, called once per layer.

    Its tensors and its result are (1, heads, tokens, head_dim). `window` is the layer's sliding window, if it has
    one.
    """

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor: ...


class UnhandledAttention(Exception):
    """The model's attention has a feature that prefix sharing would get wrong."""


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    """Compute causal attention for the last tokens of one sequence, given the keys and values of all of it.

    `query` and the result are (1, heads, queries, head_dim). `key` and `value` are (1, kv_heads, keys, head_dim).
    """
    query_length, key_length = query.shape[2], key.shape[2]
    offset = key_length - query_length
    if flash.has_flash(query, value):
        return flash.causal(query, key, value, scale, window)
    if query.is_cuda:  # the only other fused kernel doesn't support grouped-query attention
        key, value = (
            tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value)
        )
    if window is None or window >= key_length:
        window = key_length
        if 4 * offset <= query_length:
            # Padded queries make the scores square. The kernel then needs no mask, and skips the upper half.
            square = pad(query, (0, 0, offset, 0)) if offset else query
            output = scaled_dot_product_attention(square, key, value, is_causal=True, scale=scale, enable_gqa=True)
            return output[:, :, offset:]

    outputs = []
    for start, block in zip(
        range(offset, key_length, _QUERY_BLOCK), query.split(_QUERY_BLOCK, dim=2), strict=True
    ):
        first, end = max(0, start - window + 1), start + block.shape[2]
        visible = torch.ones(block.shape[2], end - first, dtype=torch.bool, device=query.device)
        visible = visible.tril_(start - first).triu_(start - first - window + 1)
        outputs.append(
            scaled_dot_product_attention(
                block, key[:, :, first:end], value[:, :, first:end], visible, scale=scale, enable_gqa=True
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
    """Pass a layer's attention to the `rnowflow_attend` argument of the model's forward call."""
    if rnowflow_attend is None:
        raise UnhandledAttention("its layers don't pass arguments on to their attention")
    if attention_mask is not None:
        raise UnhandledAttention("it builds an attention mask of its own")
    for feature, description in _UNHANDLED.items():
        if features.get(feature) is not None:
            raise UnhandledAttention(f"it has {description}")
    return rnowflow_attend(query, key, value, scaling, sliding_window).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
