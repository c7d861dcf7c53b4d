"""Causal attention within one long sequence by cuDNN, which on Hopper is far faster than flash attention.

cuDNN spends 0.1 s on planning each new shape, so lengths are padded to one of eight sizes per power of two.
Tensors are (tokens, heads, head_dim) and a logsumexp is (heads, tokens), as in `flash`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

_MIN_LENGTH = 4096
_DROPOUT, _CAUSAL = 0.0, True


def is_faster(query: Tensor, length: int) -> bool:
    return (
        length >= _MIN_LENGTH
        and query.is_cuda
        and query.shape[-1] <= 128
        and torch.backends.cudnn.is_available()
        and torch.cuda.get_device_capability(query.device)[0] == 9
    )


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """Return the output and the logsumexp."""
    output, logsumexp, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
        *map(_padded, (query, key, value)), None, True, _DROPOUT, _CAUSAL, scale=scale
    )
    return _unpadded(output, query), logsumexp.view(query.shape[1], -1)[:, : len(query)]


def gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor, scale: float | None
) -> Sequence[Tensor]:
    """Return the gradients of the query, key and value."""
    length, dropout_state = _padded_length(len(query)), query.new_empty((), dtype=torch.int64)
    padded = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
        *map(_padded, (grad, query, key, value, output)),
        pad(logsumexp, (0, length - len(query))).contiguous()[None, :, :, None],
        *(dropout_state, dropout_state, None, None, None, length, length, _DROPOUT, _CAUSAL),
        scale=scale,
    )
    return [_unpadded(gradient, query) for gradient in padded]


def _padded_length(length: int) -> int:
    return length + -length % (1 << length.bit_length() - 4)


def _padded(tensor: Tensor) -> Tensor:
    padding = tensor.new_zeros(_padded_length(len(tensor)) - len(tensor), *tensor.shape[1:])
    return torch.cat([tensor, padding]).transpose(0, 1)[None]


def _unpadded(padded: Tensor, like: Tensor) -> Tensor:
    return padded[0].transpose(0, 1)[: len(like)]
