"""Causal attention within one long run of tokens by cuDNN, which on Hopper is far faster than flash attention.

cuDNN takes a tenth of a second to plan each new shape, so lengths are padded to one of eight an octave.
Tensors and results are laid out as in `flash`.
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
    output, mass, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
        *map(_padded, (query, key, value)), None, True, _DROPOUT, _CAUSAL, scale=scale
    )
    return _unpadded(output, query), mass.view(query.shape[1], -1)[:, : len(query)]


def gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, mass: Tensor, scale: float | None
) -> Sequence[Tensor]:
    length, dropout_state = _padded_length(len(query)), query.new_empty((), dtype=torch.int64)
    padded = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
        *map(_padded, (grad, query, key, value, output)),
        pad(mass, (0, length - len(query))).contiguous()[None, :, :, None],
        *(dropout_state, dropout_state, None, None, None, length, length, _DROPOUT, _CAUSAL),
        scale=scale,
    )
    return [_unpadded(gradient, query) for gradient in padded]


def _padded_length(length: int) -> int:
    return length + -length % (1 << length.bit_length() - 4)


def _padded(rows: Tensor) -> Tensor:
    padding = rows.new_zeros(_padded_length(len(rows)) - len(rows), *rows.shape[1:])
    return torch.cat([rows, padding]).transpose(0, 1)[None]


def _unpadded(padded: Tensor, like: Tensor) -> Tensor:
    return padded[0].transpose(0, 1)[: len(like)]
