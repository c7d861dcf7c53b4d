"""Cuts the attention matrix of a prefix tree into rectangular tiles of queries and keys.

The tokens are in depth-first order, so the ancestors of a run of rows are either in that run or before its first
row. Keys that a whole run attends to need no mask, and neighbouring runs that attend to the same keys share one
tile.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

VECTOR_WIDTH = 16  # the kernel handles the keys after the last whole SIMD vector one at a time
_RUN_ROWS = 96  # fewer rows waste less work above the diagonal, and more make the kernel efficient
_MIN_CAUSAL_ROWS = 640  # from this length on, the kernel's causal mode skips enough work by itself
_MIN_SHARED_KEYS = 96  # fewer shared keys than this are not worth a kernel call of their own


@dataclass
class Tile:
    """The attention of a range of query rows to some key rows. `mask` is additive, and is (queries, keys)."""

    queries: range
    keys: Sequence[int]
    mask: Tensor | None = None
    causal: bool = False


@dataclass(frozen=True)
class _Branch:
    rows: range
    ancestors: Sequence[range]
    """The rows of its first token's ancestors, as disjoint ranges."""

    @property
    def depth(self) -> int:
        return sum(map(len, self.ancestors))


def make_tiles(lengths: Sequence[int], depths: Sequence[int]) -> tuple[list[Tile], list[Tile]]:
    """Return the diagonal tiles, which cover each query once and in order, and the tiles of shared prefixes.

    Branch i of the tree has `lengths[i]` tokens, after a prefix of `depths[i]` tokens.
    """
    diagonal: list[Tile] = []
    shared: list[Tile] = []
    latest: dict[range, Tile] = {}
    for run in _runs(lengths, depths):
        first, queries = run[0], range(run[0].rows.start, run[-1].rows.stop)
        common = _truncated(first.ancestors, min(branch.depth for branch in run))
        is_long = len(run) == 1 and len(queries) >= _MIN_CAUSAL_ROWS
        separate = [span for span in common if is_long or len(span) >= _MIN_SHARED_KEYS]
        keys = [*_without(first.ancestors, separate), *queries]
        diagonal.append(Tile(queries, keys, None if is_long else _mask(run, keys, separate), causal=is_long))
        for span in separate:
            if (neighbour := latest.get(span)) and neighbour.queries.stop == queries.start:
                neighbour.queries = range(neighbour.queries.start, queries.stop)
            else:
                latest[span] = Tile(queries, span)
                shared.append(latest[span])
    return diagonal, shared


def _runs(lengths: Sequence[int], depths: Sequence[int]) -> Iterator[list[_Branch]]:
    """Group branches into runs of rows. A long branch is cut up, and short ones of similar depth go together."""
    run: list[_Branch] = []
    path: list[range] = []
    start = 0
    for length, depth in zip(lengths, depths, strict=True):
        path = [*_truncated(path, depth), range(start, start + length)]
        even = math.ceil(length / math.ceil(length / _RUN_ROWS))
        size = length if length >= _MIN_CAUSAL_ROWS else min(_RUN_ROWS, even + -even % VECTOR_WIDTH)
        for begin in range(0, length, size):
            branch = _Branch(path[-1][begin : begin + size], _truncated(path, depth + begin))
            if run and (
                branch.rows.stop - run[0].rows.start > _RUN_ROWS or run[0].depth - branch.depth > _RUN_ROWS
            ):
                yield run
                run = []
            run.append(branch)
        start += length
    yield run


def _truncated(path: Sequence[range], depth: int) -> list[range]:
    """Return the first `depth` rows of a path."""
    offsets = zip(path, accumulate(map(len, path), initial=0), strict=False)
    return [span[: depth - before] for span, before in offsets if before < depth]


def _without(path: Sequence[range], starts: Sequence[range]) -> list[int]:
    """Return the rows of a path, except those in `starts`, each of which is the start of one of its ranges."""
    skipped = {span.start: len(span) for span in starts}
    return [row for span in path for row in span[skipped.get(span.start, 0) :]]


def _mask(run: Sequence[_Branch], keys: Sequence[int], separate: Sequence[range]) -> Tensor:
    columns, parts = {row: column for column, row in enumerate(keys)}, []
    for branch in run:
        part, diagonal = torch.full((len(branch.rows), len(keys)), -torch.inf), columns[branch.rows.start]
        part[:, [columns[row] for row in _without(branch.ancestors, separate)]] = 0
        part[:, diagonal : diagonal + len(branch.rows)].triu_(1)
        parts.append(part)
    return torch.cat(parts)
