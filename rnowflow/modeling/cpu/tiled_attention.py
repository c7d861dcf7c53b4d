"""Attention over a prefix tree on a CPU, computed tile by tile and merged by logsumexp.

Tensors are (tokens, heads, head_dim) unless they are laid out for a kernel call.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rnowflow.modeling.cpu.tiling import VECTOR_WIDTH, Tile

_MAX_PADDING = 1.15  # the largest ratio of padded to real area at which tiles share a kernel call
_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class _SingleTile:
    """A kernel call for one tile, laid out as (kv_heads, query heads per KV head, tokens, head_dim).

    The kernel then has a parallel task for each query head.
    """

    def __init__(self, tile: Tile, kv_heads: int, group: int) -> None:
        self.rows, self.mask, self.causal = slice(tile.queries.start, tile.queries.stop), tile.mask, tile.causal
        first, last, self._heads = tile.keys[0], tile.keys[-1], (kv_heads, group)
        self._keys = slice(first, last + 1) if last - first + 1 == len(tile.keys) else torch.tensor(tile.keys)

    def queries(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor[self.rows], 1, self._heads).movedim(0, 2)

    def keys(self, tensor: Tensor) -> Tensor:
        """Select the tile's rows of the keys, or of the values."""
        selected = tensor[self._keys] if isinstance(self._keys, slice) else tensor.index_select(0, self._keys)
        return selected.transpose(0, 1).unsqueeze(1).expand(*self._heads, -1, -1)

    def to_rows(self, result: Tensor) -> Tensor:
        return result.movedim(2, 0).flatten(1, 2)

    def add_key_grad(self, total: Tensor, grad: Tensor) -> None:
        total[self._keys] += grad.sum(1).transpose(0, 1)


class _StackedTiles:
    """A kernel call for neighbouring small tiles, padded to one shape: (tiles, heads, tokens, head_dim)."""

    causal = False

    def __init__(self, tiles: Sequence[Tile]) -> None:
        self.rows, (height, width) = slice(tiles[0].queries.start, tiles[-1].queries.stop), _padded_shape(tiles)
        self.mask = torch.full((len(tiles), 1, height, width), -torch.inf)
        for mask, tile in zip(self.mask, tiles, strict=True):
            assert tile.mask is not None
            mask[0, : len(tile.queries), : len(tile.keys)] = tile.mask
        self._queries = torch.tensor([row for tile in tiles for row in _padded(tile.queries, height)])
        self._keys = torch.tensor([row for tile in tiles for row in _padded(tile.keys, width)])
        self._unpadded = torch.cat(
            [torch.arange(len(tile.queries)) + index * height for index, tile in enumerate(tiles)]
        )

    def queries(self, tensor: Tensor) -> Tensor:
        return self._stacked(tensor, self._queries)

    def keys(self, tensor: Tensor) -> Tensor:
        return self._stacked(tensor, self._keys)

    def to_rows(self, result: Tensor) -> Tensor:
        return result.transpose(1, 2).flatten(0, 1).index_select(0, self._unpadded)

    def add_key_grad(self, total: Tensor, grad: Tensor) -> None:
        total.index_add_(0, self._keys, grad.transpose(1, 2).flatten(0, 1))

    def _stacked(self, tensor: Tensor, rows: Tensor) -> Tensor:
        return torch.unflatten(tensor.index_select(0, rows), 0, (len(self.mask), -1)).transpose(1, 2)


_Call = _SingleTile | _StackedTiles


class TiledAttention:
    """Attention over the tiles from `make_tiles`, for one pair of head counts."""

    def __init__(self, diagonal: Sequence[Tile], shared: Sequence[Tile], heads: int, kv_heads: int) -> None:
        layout = kv_heads, heads // kv_heads
        self._diagonal = [
            _StackedTiles(run) if len(run) > 1 else _SingleTile(run[0], *layout)
            for run in _stackable_runs(diagonal)
        ]
        self._shared = [_SingleTile(tile, *layout) for tile in shared]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Compute the attention. Tensors are (1, heads, tokens, head_dim), as for `Attend`."""
        rows = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        return _attend(*rows, self._diagonal, self._shared, scale).transpose(0, 1).unsqueeze(0)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        diagonal: list[_Call],
        shared: list[_Call],
        scale: float | None,
    ) -> Tensor:
        def attend(call: _Call) -> Iterator[Tensor]:
            inputs = call.queries(query), call.keys(key), call.keys(value)
            return map(call.to_rows, _forward(*inputs, 0.0, call.causal, attn_mask=call.mask, scale=scale))

        output, logsumexp = map(_concatenated, zip(*map(attend, diagonal), strict=True))
        for call in shared:
            (tile_output, tile_logsumexp), running = attend(call), logsumexp[call.rows]
            output[call.rows].lerp_(tile_output, (tile_logsumexp - running).sigmoid_().unsqueeze(-1))
            running.copy_(running.logaddexp(tile_logsumexp))
        ctx.diagonal, ctx.shared, ctx.scale = diagonal, shared, scale
        ctx.save_for_backward(query, key, value, output, logsumexp)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp = ctx.saved_tensors
        grad_kv = key.new_zeros(key.shape), value.new_zeros(value.shape)

        def call_backward(call: _Call) -> Tensor:
            """Accumulate the call's key and value gradients, and return its query gradient."""
            call_grad, call_query, *results = map(call.queries, (grad, query, output, logsumexp))
            inputs = call_grad, call_query, call.keys(key), call.keys(value), *results
            grad_query, *call_grad_kv = _backward(*inputs, 0.0, call.causal, attn_mask=call.mask, scale=ctx.scale)
            for total, part in zip(grad_kv, call_grad_kv, strict=True):
                call.add_key_grad(total, part)
            return call.to_rows(grad_query)

        grad_query = _concatenated(list(map(call_backward, ctx.diagonal)))
        for call in ctx.shared:
            grad_query[call.rows].add_(call_backward(call))
        return grad_query, *grad_kv, None, None, None


_attend: Callable[..., Tensor] = _Attention.apply


def _stackable_runs(tiles: Sequence[Tile]) -> Iterator[list[Tile]]:
    """Yield runs of neighbouring tiles that a little padding would give one shape."""
    run, area = [tiles[0]], _area(tiles[:1])
    for tile in tiles[1:]:
        if tile.causal or run[0].causal or _area([*run, tile]) > _MAX_PADDING * (area + _area([tile])):
            yield run
            run, area = [], 0
        run.append(tile)
        area += _area([tile])
    yield run


def _padded_shape(tiles: Sequence[Tile]) -> tuple[int, int]:
    width = max(len(tile.keys) for tile in tiles)
    return max(len(tile.queries) for tile in tiles), width + -width % VECTOR_WIDTH


def _area(tiles: Sequence[Tile]) -> int:
    height, width = _padded_shape(tiles)
    return len(tiles) * height * width


def _padded(rows: Sequence[int], length: int) -> list[int]:
    """Pad a list of row indices. The mask hides the padding, so it may repeat any row."""
    return [*rows, *[rows[-1]] * (length - len(rows))]


def _concatenated(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
