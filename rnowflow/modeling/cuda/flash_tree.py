"""A prefix tree for flash attention, in which all the branches of a node read one copy of its keys.

One call attends within every node. Then one call for each level of the tree lets the tokens below a node
attend to it, and the parts are joined by their log-sum-exps. The result is ordinary causal attention.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rnowflow.modeling.cuda import cudnn, flash
from rnowflow.modeling.cuda.flash import Spans
from rnowflow.modeling.tree import common_prefix, positions_of

_MIN_SHARED = 16  # a level costs a pass over the tokens below it, so repeating a few tokens is cheaper


@dataclass(frozen=True)
class _Part:
    """Some of the attention: `spans` over these rows, or over all rows. Without spans it is one long node."""

    spans: Spans | None
    queries: Tensor | None = None
    keys: Tensor | None = None

    def attend(self, *inputs: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
        query, key, value = map(_take, inputs, (self.queries, self.keys, self.keys))
        if self.spans is None:
            return cudnn.attention(query, key, value, scale)
        return flash.flash_attention(query, key, value, self.spans, scale)

    def gradients(self, *inputs: Tensor, mass: Tensor, scale: float | None) -> Sequence[Tensor]:
        rows = self.queries, self.queries, self.keys, self.keys, self.queries
        grad, query, key, value, output = map(_take, inputs, rows)
        mass = mass.contiguous() if self.queries is None else mass.index_select(1, self.queries)
        if self.spans is None:
            return cudnn.gradients(grad, query, key, value, output, mass, scale)
        return flash.flash_gradients(grad, query, key, value, output, mass, self.spans, scale)


class FlashTree:
    """Has the interface of `PrefixTree`. Nodes lie depth first, so a node's descendants follow it."""

    def __init__(self, sequences: Sequence[tuple[int, ...]]) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.paths: list[list[int]] = [[] for _ in sequences]
        self._lineages: list[list[range]] = []
        """For each node, the rows of its ancestors and then its own."""
        self._parts: dict[int | None, list[_Part]] = {}

        pending: list[tuple[list[int], list[range]]] = [
            (sorted(range(len(sequences)), key=sequences.__getitem__), [])
        ]
        while pending:
            members, lineage = pending.pop()
            first, depth = sequences[members[0]], sum(map(len, lineage))
            shared = common_prefix(first, sequences[members[-1]])
            if shared - depth >= (_MIN_SHARED if len(members) > 1 else 1):
                lineage = [*lineage, range(len(self.tokens), len(self.tokens) + shared - depth)]
                self._lineages.append(lineage)
                self.tokens += first[depth:shared]
                self.positions += positions_of(first)[depth:shared]
            if len(members) == 1:
                self.paths[members[0]] = _joined(lineage)
                continue
            # By their next token. A sequence that has none is a branch by itself.
            following = {member: sequences[member][shared : shared + 1] or member for member in members}
            branches = groupby(members, following.get)
            pending += [(list(branch), lineage) for _, branch in branches]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        if window not in self._parts:
            if window is not None and window < max(map(len, self.paths)):
                self._parts[window] = [self._windowed(window, query.device)]
            else:
                self._parts[window] = [*self._within_nodes(query), *self._between_levels(query.device)]
        rows = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
        return _attend(*rows, self._parts[window], scale).transpose(0, 1).unsqueeze(0)

    def _within_nodes(self, query: Tensor) -> Iterator[_Part]:
        nodes = [lineage[-1] for lineage in self._lineages]
        long = [node for node in nodes if cudnn.is_faster(query, len(node))]
        for node in long:
            rows = None if len(nodes) == 1 else _indices([node], query.device)
            yield _Part(None, rows, rows)
        if short := [node for node in nodes if node not in long]:
            lengths, rows = [*map(len, short)], _indices(short, query.device) if long else None
            yield _Part(Spans.of(lengths, lengths, query.device, causal=True), rows, rows)

    def _between_levels(self, device: torch.device) -> Iterator[_Part]:
        for level in range(max(map(len, self._lineages)) - 1):
            below = {  # a node's last descendant has the last word
                lineage[level]: range(lineage[level].stop, lineage[-1].stop)
                for lineage in self._lineages
                if len(lineage) > level + 1
            }
            spans = Spans.of([*map(len, below.values())], [*map(len, below)], device)
            yield _Part(spans, _indices(below.values(), device), _indices(below, device))

    def _windowed(self, window: int, device: torch.device) -> _Part:
        """A window starts elsewhere for every token, so each node takes a copy of the keys just above it."""
        seen = [_joined(lineage)[-(len(lineage[-1]) + window - 1) :] for lineage in self._lineages]
        lengths = [len(lineage[-1]) for lineage in self._lineages]
        spans = Spans.of(lengths, [*map(len, seen)], device, causal=True, window=window)
        return _Part(spans, keys=torch.tensor(_joined(seen), device=device))


class _Attention(torch.autograd.Function):
    """Only the first part may span all queries. Nothing that is gathered for a part is kept."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, parts: list[_Part], scale: float | None
    ) -> Tensor:
        if parts[0].queries is None:
            output, mass = parts[0].attend(query, key, value, scale=scale)
        else:
            output = query.new_zeros(query.shape)
            mass = query.new_full(query.shape[1::-1], -torch.inf, dtype=torch.float32)
        for part in parts:
            if (rows := part.queries) is not None:
                extra, extra_mass = part.attend(query, key, value, scale=scale)
                mass_so_far = mass[:, rows]
                weight = (mass_so_far - extra_mass).sigmoid_().T.unsqueeze(-1).to(output.dtype)
                output[rows] = extra.lerp_(_take(output, rows), weight)
                mass[:, rows] = mass_so_far.logaddexp(extra_mass)
        ctx.parts, ctx.scale = parts, scale
        ctx.save_for_backward(query, key, value, output, mass)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, mass = ctx.saved_tensors
        totals: list[Tensor | None] = [None] * len(inputs)
        for part in ctx.parts:
            shares = part.gradients(grad, *inputs, output, mass=mass, scale=ctx.scale)
            totals = list(map(_add, totals, shares, (part.queries, part.keys, part.keys), inputs))
        return *totals, None, None


_attend: Callable[..., Tensor] = _Attention.apply


def _take(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return tensor if rows is None else tensor.index_select(0, rows)


def _add(total: Tensor | None, share: Tensor, rows: Tensor | None, like: Tensor) -> Tensor:
    if rows is None:
        return share
    if total is None and len(rows) > len(like):  # rows repeat, and bfloat16 would lose the end of a long sum
        return like.new_zeros(like.shape, dtype=torch.float32).index_add_(0, rows, share.float())
    if total is None:
        return like.new_zeros(like.shape).index_put_((rows,), share)
    return total.index_put_((rows,), share.add_(_take(total, rows)))


def _joined(runs: Iterable[Sequence[int]]) -> list[int]:
    rows: list[int] = []
    for run in runs:
        rows += run
    return rows


def _indices(runs: Iterable[range], device: torch.device) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop) for run in runs]).to(device)
