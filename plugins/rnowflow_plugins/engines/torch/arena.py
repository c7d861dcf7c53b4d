"""The cache for flash attention: both stores in one block of memory that stays put, as CUDA graphs need."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from rnowflow.modeling import Policy
from rnowflow_plugins.engines.torch.cache import Cache, Shape, States, Step, Store
from rnowflow_plugins.engines.torch.flash_step import TILE, FlashStep, Seats
from rnowflow_plugins.engines.torch.graphs import Graphs

_SMALLEST_BATCH = 8
_PREFILL_COST = 8


class _Region(Store):
    """A store that is a view of the arena from `start` on, and moves all layers' states in one kernel."""

    def __init__(self, arena: Tensor, start: int, shape: Shape) -> None:
        self.start, self.end, self.shape = start, start + shape.size, shape
        self.block: Tensor = arena[:, self.start : self.end].unflatten(1, shape).transpose(2, 3)

    def overlap(self, shape: Shape) -> Tensor:
        return self.block[:, : shape.rows, :, : shape.width]

    def read(self, row: int, length: int) -> Tensor:
        return self.block[:, row, :, :length]

    def copy(self, row: int, length: int) -> Tensor:
        return self.read(row, length).clone()

    def write(self, row: int, states: States, start: int = 0) -> None:
        stacked = states if isinstance(states, Tensor) else torch.stack(list(states))
        self.block[:, row, :, start : start + stacked.shape[2]] = stacked


class ArenaCache(Cache):
    """The arena grows as it is needed and is then kept, since moving it means recording the graphs again."""

    prompts: _Region
    own: _Region

    def __init__(self, policy: Policy, layout: Sequence[Tensor], cache_bytes: int) -> None:
        heads, _, dim = layout[0].shape
        # The first place takes the states of the rows that only pad a batch.
        self._arena = layout[0].new_zeros(len(layout), 1, heads, dim)
        self._team = max(1, TILE * heads // policy.model.config.get_text_config().num_attention_heads)
        super().__init__(policy, layout, cache_bytes)
        self._graphs = Graphs(self._logits, self._pack(Step([], [], [], [], [])), policy.device)
        self.prefill_cost = _PREFILL_COST if self._graphs.enabled else 1

    def clear(self) -> None:
        self.prompts = self.own = _Region(self._arena, 1, Shape(0, 0))

    def resize(self, prompts: Shape, own: Shape) -> None:
        needed = 1 + prompts.size + own.size
        if needed > self._arena.shape[1]:
            # A power of two below the limit, so that the old arena and the new are never both large.
            halvings = max(1, (self.capacity + 1) // needed).bit_length() - 1
            places = max(needed, (self.capacity + 1) >> halvings)
            self._graphs.forget()
            self._arena = self._arena.new_empty(len(self._arena), places, *self._arena.shape[2:])
        old = self.prompts, self.own
        new = self.prompts, self.own = (
            _Region(self._arena, 1, prompts),
            _Region(self._arena, 1 + prompts.size, own),
        )
        moves = [(a.overlap(b.shape), b.overlap(a.shape)) for a, b in zip(old, new, strict=True)]
        for index in range(len(self._arena) if old[1].shape.size else 0):
            held = [source[index].clone() for source, _ in moves]  # one store may move onto the other
            for (_, target), states in zip(moves, held, strict=True):
                target[index] = states

    def decode(self, step: Step) -> Tensor:
        return self._graphs(self._pack(step))[: len(step.tokens)]

    def _pack(self, step: Step) -> Tensor:
        """The step as one table, sorted by prompt and padded to a power of two."""
        prompts, own, live = self.prompts, self.own, len(step.tokens)
        columns: list[tuple[int, ...]] = []
        seat_of = [0] * max(_SMALLEST_BATCH, 1 << (live - 1).bit_length())
        by_prompt = step.prompt_of.__getitem__
        for prompt, members in groupby(sorted(range(live), key=by_prompt), by_prompt):
            group, start = list(members), prompts.start + prompt * prompts.shape.width
            for rank, row in enumerate(group):
                seat_of[row] = seat = len(columns)
                place_in_team = rank % self._team
                team_end = seat + min(self._team - place_in_team, len(group) - rank)
                columns.append(
                    (
                        *(step.tokens[row], step.positions[row], start, step.prompt_lengths[prompt]),
                        *(own.start + row * own.shape.width, step.own_lengths[row]),
                        team_end if place_in_team else seat,
                    )
                )
        columns += [(0, 0, 0, 0, 0, 0, seat) for seat in range(live, len(seat_of))]
        return torch.tensor([seat_of, *zip(*columns, strict=True)])

    def _logits(self, table: Tensor) -> Tensor:
        seat_of, tokens, positions, *seats = table
        return self._policy.text_logits(tokens, positions, seat_of, FlashStep(self._arena, Seats(*seats)))
