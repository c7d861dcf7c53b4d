"""Attention over a prefix tree's tiles on a CPU, joined by their log-sum-exps. Tensors are (rows, heads, dim)."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rnowflow.modeling.cpu.tiles import VECTOR, Tile

_MOST_PADDING = 1.15
_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class _Alone:
    """One tile for the kernel, as (key heads, query heads of each, rows, dim): a task for each query head."""

    def __init__(self, tile: Tile, key_heads: int, group: int) -> None:
        self.rows, self.mask, self.causal = slice(tile.queries.start, tile.queries.stop), tile.mask, tile.causal
        first, last, self._heads = tile.keys[0], tile.keys[-1], (key_heads, group)
        self._keys = slice(first, last + 1) if last - first + 1 == len(tile.keys) else torch.tensor(tile.keys)

    def queries(self, whole: Tensor) -> Tensor:
        return torch.unflatten(whole[self.rows], 1, self._heads).movedim(0, 2)

    def states(self, whole: Tensor) -> Tensor:
        own = whole[self._keys] if isinstance(self._keys, slice) else whole.index_select(0, self._keys)
        return own.transpose(0, 1).unsqueeze(1).expand(*self._heads, -1, -1)

    def as_rows(self, result: Tensor) -> Tensor:
        return result.movedim(2, 0).flatten(1, 2)

    def add_to_states(self, total: Tensor, share: Tensor) -> None:
        total[self._keys] += share.sum(1).transpose(0, 1)


class _Stack:
    """Neighbouring small tiles, padded to one shape for one call of the kernel: (tiles, heads, rows, dim)."""

    causal = False

    def __init__(self, tiles: Sequence[Tile]) -> None:
        self.rows, (height, width) = slice(tiles[0].queries.start, tiles[-1].queries.stop), _padded_shape(tiles)
        self.mask = torch.full((len(tiles), 1, height, width), -torch.inf)
        for mask, tile in zip(self.mask, tiles, strict=True):
            assert tile.mask is not None
            mask[0, : len(tile.queries), : len(tile.keys)] = tile.mask
        self._queries = torch.tensor([row for tile in tiles for row in _padded(tile.queries, height)])
        self._keys = torch.tensor([row for tile in tiles for row in _padded(tile.keys, width)])
        self._real = torch.cat([torch.arange(len(tile.queries)) + at * height for at, tile in enumerate(tiles)])

    def queries(self, whole: Tensor) -> Tensor:
        return self._stacked(whole, self._queries)

    def states(self, whole: Tensor) -> Tensor:
        return self._stacked(whole, self._keys)

    def as_rows(self, result: Tensor) -> Tensor:
        return result.transpose(1, 2).flatten(0, 1).index_select(0, self._real)

    def add_to_states(self, total: Tensor, share: Tensor) -> None:
        total.index_add_(0, self._keys, share.transpose(1, 2).flatten(0, 1))

    def _stacked(self, whole: Tensor, rows: Tensor) -> Tensor:
        return torch.unflatten(whole.index_select(0, rows), 0, (len(self.mask), -1)).transpose(1, 2)


_Call = _Alone | _Stack


class TiledAttention:
    """For the tiles that `tile` gives, and heads of one layout."""

    def __init__(self, own: Sequence[Tile], shared: Sequence[Tile], heads: int, key_heads: int) -> None:
        layout = key_heads, heads // key_heads
        self._own = [_Stack(some) if len(some) > 1 else _Alone(some[0], *layout) for some in _alike(own)]
        self._shared = [_Alone(tile, *layout) for tile in shared]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """With the layout of `Attend`."""
        rows = (one.squeeze(0).transpose(0, 1) for one in (query, key, value))
        return _attend(*rows, self._own, self._shared, scale).transpose(0, 1).unsqueeze(0)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        own: list[_Call],
        shared: list[_Call],
        scale: float | None,
    ) -> Tensor:
        def attend(call: _Call) -> Iterator[Tensor]:
            inputs = call.queries(query), call.states(key), call.states(value)
            return map(call.as_rows, _forward(*inputs, 0.0, call.causal, attn_mask=call.mask, scale=scale))

        output, mass = map(_joined, zip(*map(attend, own), strict=True))
        for call in shared:
            (extra, extra_mass), so_far = attend(call), mass[call.rows]
            output[call.rows].lerp_(extra, (extra_mass - so_far).sigmoid_().unsqueeze(-1))
            so_far.copy_(so_far.logaddexp(extra_mass))
        ctx.own, ctx.shared, ctx.scale = own, shared, scale
        ctx.save_for_backward(query, key, value, output, mass)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, mass = ctx.saved_tensors
        of_states = key.new_zeros(key.shape), value.new_zeros(value.shape)

        def back_through(call: _Call) -> Tensor:
            """Adds to the states' gradients, and returns the queries'."""
            own_grad, own_query, *results = map(call.queries, (grad, query, output, mass))
            inputs = own_grad, own_query, call.states(key), call.states(value), *results
            of_query, *shares = _backward(*inputs, 0.0, call.causal, attn_mask=call.mask, scale=ctx.scale)
            for total, share in zip(of_states, shares, strict=True):
                call.add_to_states(total, share)
            return call.as_rows(of_query)

        of_query = _joined(list(map(back_through, ctx.own)))
        for call in ctx.shared:
            of_query[call.rows].add_(back_through(call))
        return of_query, *of_states, None, None, None


_attend: Callable[..., Tensor] = _Attention.apply


def _alike(tiles: Sequence[Tile]) -> Iterator[list[Tile]]:
    """Runs of tiles that little padding would give one shape."""
    run, area = [tiles[0]], _area(tiles[:1])
    for tile in tiles[1:]:
        if tile.causal or run[0].causal or _area([*run, tile]) > _MOST_PADDING * (area + _area([tile])):
            yield run
            run, area = [], 0
        run.append(tile)
        area += _area([tile])
    yield run


def _padded_shape(tiles: Sequence[Tile]) -> tuple[int, int]:
    width = max(len(tile.keys) for tile in tiles)
    return max(len(tile.queries) for tile in tiles), width + -width % VECTOR


def _area(tiles: Sequence[Tile]) -> int:
    height, width = _padded_shape(tiles)
    return len(tiles) * height * width


def _padded(rows: Sequence[int], length: int) -> list[int]:
    """The mask hides the padding wholly, so it may repeat any row."""
    return [*rows, *[rows[-1]] * (length - len(rows))]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
