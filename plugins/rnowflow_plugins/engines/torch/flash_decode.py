"""The attention of one decode step as a single flash kernel per layer, in static shapes for CUDA graphs.

The location of each sequence's keys is passed as data, so it changes no shape. As in Flash-Decoding, the keys of
the prompt and of the suffix are split into several parts, so that a small batch still fills the GPU, and the parts
are merged by logsumexp. Neighbouring sequences with the same prompt read it together.
"""

import math
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from rnowflow.modeling import Spans, flash_attention

QUERY_TILE = 128
"""The number of query rows that the kernel processes at once."""
_TARGET_SPLITS = 256  # splits of all the suffixes together: about what keeps a large GPU busy
_MAX_SPLITS = 16


class SequenceLayout(NamedTuple):
    """Where the keys of a decode step lie. Each tensor is (sequences,), and a start is a slot of the KV buffer."""

    prompt_start: Tensor
    prompt_length: Tensor
    suffix_start: Tensor
    suffix_length: Tensor
    """The length before the new token."""
    query_start: Tensor
    """The sequence at which the span of queries for this sequence's prompt starts.

    The first sequence of a tile has its own index, and its span covers the whole tile. The others have the index
    of the tile's end, so their spans are empty.
    """


class FlashDecodeAttention:
    """The `Attend` of one decode step. Each call stores and reads the next layer's keys and values."""

    def __init__(self, buffer: Tensor, layout: SequenceLayout) -> None:
        """`buffer` holds each layer's keys and then its values: (2 * layers, slots, kv_heads, head_dim)."""
        self._buffer, self._layout = buffer, layout
        self._key_index = count(0, 2)
        self._rows = len(layout.suffix_start)
        self._splits = max(1, min(_MAX_SPLITS, _TARGET_SPLITS // self._rows))
        self._new_slots = layout.suffix_start + layout.suffix_length
        self._spans: dict[int | None, Spans] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        index = next(self._key_index)
        keys, values = self._buffer[index], self._buffer[index + 1]
        keys.index_copy_(0, self._new_slots, key[0].transpose(0, 1))
        values.index_copy_(0, self._new_slots, value[0].transpose(0, 1))

        # Query heads that share a KV head are folded into query rows.
        kv_heads, head_dim = keys.shape[1:]
        group, parts = query.shape[1] // kv_heads, 2 * self._splits
        if window not in self._spans:
            self._spans[window] = self._make_spans(group, window)
        folded = query[0].unflatten(0, (kv_heads, group)).permute(2, 1, 0, 3)
        repeated = folded.expand(parts, *folded.shape).reshape(-1, kv_heads, head_dim)
        outputs, logsumexp = flash_attention(repeated, keys, values, self._spans[window], scale)

        weights = logsumexp.nan_to_num_(math.nan, posinf=-math.inf).view(kv_heads, parts, -1).softmax(1)
        merged = (outputs.view(parts, -1, kv_heads, head_dim) * weights.permute(1, 2, 0).unsqueeze(-1)).sum(0)
        unfolded = merged.view(self._rows, group, kv_heads, head_dim).transpose(1, 2)
        output = unfolded.to(query.dtype, memory_format=torch.contiguous_format)
        return output.reshape(1, self._rows, -1, head_dim).transpose(1, 2)

    def _make_spans(self, group: int, window: int | None) -> Spans:
        layout, device = self._layout, self._buffer.device
        sequence = torch.arange(self._rows, device=device)
        starts = torch.stack([layout.prompt_start, layout.suffix_start])
        lengths = torch.stack([layout.prompt_length, layout.suffix_length + 1])
        query_starts = torch.stack([layout.query_start if window is None else sequence, sequence])
        if window is not None:
            visible = torch.stack([(window - lengths[1]).clamp(min=0), torch.full_like(sequence, window)])
            starts, lengths = starts + (lengths - visible).clamp(min=0), lengths.minimum(visible)

        # From here on, tensors are (split, prompt or suffix, sequence).
        split = torch.arange(self._splits, device=device)[:, None, None]
        offsets, ends = (lengths * index // self._splits for index in (split, split + 1))
        part = torch.arange(2 * self._splits, device=device).view(-1, 2, 1)
        total = sequence.new_full((1,), 2 * self._splits * self._rows)
        return Spans(
            query_bounds=(group * torch.cat([(part * self._rows + query_starts).flatten(), total])).int(),
            key_bounds=torch.cat([(starts + offsets).flatten(), sequence[:1]]).int(),
            key_lengths=(ends - offsets).flatten().int(),
            longest_query=max(QUERY_TILE, group),
            longest_key=self._buffer.shape[1],
        )
