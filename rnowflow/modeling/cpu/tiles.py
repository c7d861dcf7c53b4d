"""Cuts attention over a prefix tree into rectangles of queries and keys.

The rows lie depth first, so the ancestors of a run of rows are in that run or above its first row. What all of a
run sees needs no mask, and neighbouring runs that see the same read it together.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

VECTOR = 16  # the kernel takes the keys after the last whole vector one at a time
_RUN = 96  # rows: fewer waste less above the diagonal, and more make the kernel efficient
_SQUARE = 640  # from this length on, the kernel skips enough of a causal square by itself
_APART = 96  # fewer shared keys than this are not worth a call of their own


@dataclass
class Tile:
    queries: range
    keys: Sequence[int]
    mask: Tensor | None = None
    causal: bool = False


@dataclass(frozen=True)
class _Branch:
    rows: range
    above: Sequence[range]
    """The rows of its first token's ancestors, in stretches that lie apart."""

    @property
    def depth(self) -> int:
        return sum(map(len, self.above))


def tile(lengths: Sequence[int], depths: Sequence[int]) -> tuple[list[Tile], list[Tile]]:
    """Tiles that hold each row once, in order, and tiles with the keys that those leave out."""
    own: list[Tile] = []
    shared: list[Tile] = []
    latest: dict[range, Tile] = {}
    for run in _runs(lengths, depths):
        first, queries = run[0], range(run[0].rows.start, run[-1].rows.stop)
        common = _start(first.above, min(branch.depth for branch in run))
        long = len(run) == 1 and len(queries) >= _SQUARE
        apart = [stretch for stretch in common if long or len(stretch) >= _APART]
        keys = [*_without(first.above, apart), *queries]
        own.append(Tile(queries, keys, None if long else _mask(run, keys, apart), causal=long))
        for stretch in apart:
            if (neighbour := latest.get(stretch)) and neighbour.queries.stop == queries.start:
                neighbour.queries = range(neighbour.queries.start, queries.stop)
            else:
                latest[stretch] = Tile(queries, stretch)
                shared.append(latest[stretch])
    return own, shared


def _runs(lengths: Sequence[int], depths: Sequence[int]) -> Iterator[list[_Branch]]:
    """A long branch is cut up, and short ones from about the same depth go together."""
    run: list[_Branch] = []
    path: list[range] = []
    start = 0
    for length, depth in zip(lengths, depths, strict=True):
        path = [*_start(path, depth), range(start, start + length)]
        even = math.ceil(length / math.ceil(length / _RUN))
        size = length if length >= _SQUARE else min(_RUN, even + -even % VECTOR)
        for begin in range(0, length, size):
            branch = _Branch(path[-1][begin : begin + size], _start(path, depth + begin))
            if run and (branch.rows.stop - run[0].rows.start > _RUN or run[0].depth - branch.depth > _RUN):
                yield run
                run = []
            run.append(branch)
        start += length
    yield run


def _start(path: Sequence[range], depth: int) -> list[range]:
    """Its first `depth` rows."""
    places = zip(path, accumulate(map(len, path), initial=0), strict=False)
    return [stretch[: depth - before] for stretch, before in places if before < depth]


def _without(path: Sequence[range], starts: Sequence[range]) -> list[int]:
    """Its rows, less these starts of its stretches."""
    skipped = {stretch.start: len(stretch) for stretch in starts}
    return [row for stretch in path for row in stretch[skipped.get(stretch.start, 0) :]]


def _mask(run: Sequence[_Branch], keys: Sequence[int], apart: Sequence[range]) -> Tensor:
    columns, parts = {row: column for column, row in enumerate(keys)}, []
    for branch in run:
        part, own = torch.full((len(branch.rows), len(keys)), -torch.inf), columns[branch.rows.start]
        part[:, [columns[row] for row in _without(branch.above, apart)]] = 0
        part[:, own : own + len(branch.rows)].triu_(1)
        parts.append(part)
    return torch.cat(parts)
