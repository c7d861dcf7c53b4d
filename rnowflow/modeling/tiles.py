"""Attention over a prefix tree on a CPU, as rectangles of queries and keys that are joined by their log-sum-exps.

The rows lie depth first, so the ancestors of a run of rows are in that run or above its first row. What all of a
run sees needs no mask, and neighbouring runs that see the same read it together.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_RUN = 96  # rows: fewer waste less above the diagonal, and more make the kernel efficient
_SQUARE = 1536  # from this length on, the kernel skips enough of a causal square by itself
_APART = 96  # fewer shared keys than this are not worth a call of their own


@dataclass
class Tile:
    queries: slice
    keys: slice | Tensor
    mask: Tensor | None = None
    causal: bool = False


@dataclass(frozen=True)
class _Branch:
    rows: range
    above: Sequence[int]
    """The rows of its first token's ancestors."""


def tile(lengths: Sequence[int], depths: Sequence[int]) -> tuple[list[Tile], list[Tile]]:
    """Tiles that hold each row once, and tiles with the keys that those leave out."""
    own: list[Tile] = []
    shared: list[Tile] = []
    seen_last: Sequence[int] = ()
    for run in _runs(lengths, depths):
        first, queries = run[0], slice(run[0].rows.start, run[-1].rows.stop)
        common, square = min(len(branch.above) for branch in run), len(run) == 1
        apart = common if common >= _APART or len(first.rows) >= _SQUARE else 0
        keys = [*first.above[apart:], *range(queries.start, queries.stop)]
        plain = square and apart == common
        own.append(Tile(queries, _selection(keys), None if plain else _mask(run, keys, apart), plain))
        if apart and shared and shared[-1].queries.stop == queries.start and first.above[:apart] == seen_last:
            shared[-1].queries = slice(shared[-1].queries.start, queries.stop)
        elif apart:
            shared.append(Tile(queries, _selection(seen_last := first.above[:apart])))
    return own, shared


def _runs(lengths: Sequence[int], depths: Sequence[int]) -> Iterator[list[_Branch]]:
    """A long branch is cut up, and short ones from about the same depth go together."""
    run: list[_Branch] = []
    path: list[int] = []
    start = 0
    for length, depth in zip(lengths, depths, strict=True):
        path = [*path[:depth], *range(start, start + length)]
        cuts = 1 if length >= _SQUARE else -(-length // _RUN)
        for index in range(cuts):
            begin, end = length * index // cuts, length * (index + 1) // cuts
            branch = _Branch(range(start + begin, start + end), path[: depth + begin])
            if run and (
                branch.rows.stop - run[0].rows.start > _RUN or len(run[0].above) - len(branch.above) > _RUN
            ):
                yield run
                run = []
            run.append(branch)
        start += length
    yield run


def _selection(rows: Sequence[int]) -> slice | Tensor:
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else torch.tensor(rows)


def _mask(run: Sequence[_Branch], keys: Sequence[int], skipped: int) -> Tensor:
    columns, parts = {row: column for column, row in enumerate(keys)}, []
    for branch in run:
        part, own = torch.full((len(branch.rows), len(keys)), -torch.inf), columns[branch.rows.start]
        part[:, [columns[row] for row in branch.above[skipped:]]] = 0
        part[:, own : own + len(branch.rows)].triu_(1)
        parts.append(part)
    return torch.cat(parts)


class _Attention(torch.autograd.Function):
    """Tensors are (key heads, query heads of each, rows, dim), so the kernel has a task for each query head."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        own: list[Tile],
        shared: list[Tile],
        scale: float | None,
    ) -> Tensor:
        def attend(tile: Tile) -> tuple[Tensor, Tensor]:
            kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
            return kernel(*_inputs(tile, query, key, value), 0.0, tile.causal, attn_mask=tile.mask, scale=scale)  # type: ignore[no-any-return]

        output, mass = torch.empty_like(query), query.new_empty(query.shape[:-1])
        for tile in own:
            output[:, :, tile.queries], mass[:, :, tile.queries] = attend(tile)
        for tile in shared:
            (extra, extra_mass), so_far = attend(tile), mass[:, :, tile.queries]
            output[:, :, tile.queries].lerp_(extra, (extra_mass - so_far).sigmoid_().unsqueeze(-1))
            so_far.copy_(so_far.logaddexp(extra_mass))
        ctx.tiles, ctx.scale = [*own, *shared], scale
        ctx.save_for_backward(query, key, value, output, mass)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, mass = ctx.saved_tensors
        grad_query, *of_states = map(torch.zeros_like, inputs)
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        for tile in ctx.tiles:
            own_grad, *results = (one[:, :, tile.queries] for one in (grad, output, mass))
            settings = {"attn_mask": tile.mask, "scale": ctx.scale}
            of_query, *shares = kernel(own_grad, *_inputs(tile, *inputs), *results, 0.0, tile.causal, **settings)
            grad_query[:, :, tile.queries] += of_query
            for total, share in zip(of_states, shares, strict=True):
                total[:, :, tile.keys] += share.sum(1, keepdim=True)
        return grad_query, *of_states, None, None, None


_attend: Callable[..., Tensor] = _Attention.apply


def tiled_attention(
    query: Tensor, key: Tensor, value: Tensor, tiles: tuple[list[Tile], list[Tile]], scale: float | None
) -> Tensor:
    grouped = (one.squeeze(0).unflatten(0, (key.shape[1], -1)) for one in (query, key, value))
    return _attend(*grouped, *tiles, scale).flatten(0, 1).unsqueeze(0)


def _inputs(tile: Tile, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    states = (one[:, :, tile.keys].expand(-1, query.shape[1], -1, -1) for one in (key, value))
    return query[:, :, tile.queries], *states
