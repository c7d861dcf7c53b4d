"""The cache as ordinary tensors, and the attention of one decoding step over them.

Scores are taken against the prompt and against a sequence's own tokens separately, so a group reads its prompt in
one matrix product. On a CPU each call to torch counts, so whatever the layers have in common is made once.
"""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from rnowflow_plugins.engines.torch.cache import Cache, Shape, States, Step, Store, round_up

_VECTOR = 8  # products are quicker on whole vectors, and the same views then serve several steps


class _Layer(NamedTuple):
    """Views of a layer's states: what is in use as batches of matrices, and all of it as a row for each place."""

    keys: Tensor
    """Transposed."""
    values: Tensor
    key_places: Tensor
    value_places: Tensor


class _Tensors(Store):
    """A tensor of (rows, heads, width, dim) for each state."""

    def __init__(self) -> None:
        self.states: list[Tensor] = []
        self.shape = Shape(0, 0)
        self._views: dict[Shape, list[_Layer]] = {}

    def resize(self, shape: Shape, like: Sequence[Tensor]) -> None:
        if shape == self.shape:
            return
        self._views = {}
        kept = slice(min(shape.rows, self.shape.rows)), slice(None), slice(min(shape.width, self.shape.width))
        for index, model in enumerate(like):
            # Zeros, because a masked NaN would still spoil the product it is in.
            resized = model.new_zeros(shape.rows, model.shape[0], shape.width, model.shape[2])
            if index < len(self.states):
                resized[kept] = self.states[index][kept]
            self.states[index : index + 1] = [resized]
        self.shape = shape

    def in_use(self, rows: int, width: int) -> list[_Layer]:
        if (shape := Shape(rows, width)) not in self._views:
            used = [state[:rows, :, :width].flatten(0, 1) for state in self.states]
            places = [state.flatten(0, 2) for state in self.states]
            layers = (_Layer(used[at].mT, used[at + 1], *places[at : at + 2]) for at in range(0, len(used), 2))
            self._views = {shape: list(layers)}
        return self._views[shape]

    def read(self, row: int, length: int) -> list[Tensor]:
        return [state[row, :, :length] for state in self.states]

    def copy(self, row: int, length: int) -> list[Tensor]:
        return [state.clone() for state in self.read(row, length)]

    def write(self, row: int, states: States, start: int = 0) -> None:
        for stored, state in zip(self.states, states, strict=True):
            stored[row, :, start : start + state.shape[1]] = state


class DenseCache(Cache):
    """For any device and precision. Clearing it gives its memory back."""

    prompts: _Tensors
    own: _Tensors

    def clear(self) -> None:
        self.prompts, self.own = _Tensors(), _Tensors()

    def resize(self, prompts: Shape, own: Shape) -> None:
        self.prompts.resize(prompts, self._layout)
        self.own.resize(own, self._layout)

    def decode(self, step: Step) -> Tensor:
        attend = _DenseStep(self.prompts, self.own, step)
        return self._policy.logits(step.tokens, step.positions, range(len(step.tokens)), attend)


class _Seating(NamedTuple):
    """For one number of key heads. Each (sequence, head) is a matrix of its own in a batched product."""

    places: Tensor
    """Where the new states go, as (heads, sequences)."""
    occupants: Tensor
    """For each (prompt, head, seat), the (sequence, head) that sits there."""
    seats: Tensor
    """The inverse."""
    bias: Tensor


class _DenseStep:
    def __init__(self, prompts: _Tensors, own: _Tensors, step: Step) -> None:
        self._step, self._own = step, own
        self._widths = [round_up(max(step.prompt_lengths), _VECTOR), round_up(max(step.own_lengths) + 1, _VECTOR)]
        self._layers = zip(
            prompts.in_use(len(step.prompt_lengths), self._widths[0]),
            own.in_use(len(step.tokens), self._widths[1]),
            strict=True,
        )
        self._seatings: dict[tuple[int, int | None], _Seating] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        prompt, own = next(self._layers)
        _, heads, rows, dim = key.shape
        if (heads, window) not in self._seatings:
            self._seatings[heads, window] = self._seating(heads, window)
        places, occupants, seats, bias = self._seatings[heads, window]
        own.key_places.index_put_((places,), key)
        own.value_places.index_put_((places,), value)

        def times_prompts(left: Tensor, right: Tensor) -> Tensor:
            seated = left.index_select(0, occupants).view(len(right), -1, left.shape[2])
            return seated.bmm(right).view(len(occupants), -1, right.shape[2]).index_select(0, seats)

        # Query heads that share a key head become rows of one product.
        query = query.transpose(1, 2).reshape(rows * heads, -1, dim)
        scores = torch.cat([times_prompts(query, prompt.keys), query.bmm(own.keys)], 2)
        weights = bias.add(scores, alpha=dim**-0.5 if scale is None else scale).softmax(2).to(query.dtype)
        of_prompt, of_own = weights.split_with_sizes(self._widths, 2)
        output = times_prompts(of_prompt, prompt.values).baddbmm_(of_own, own.values)
        return output.view(1, rows, -1, output.shape[2]).transpose(1, 2)

    def _seating(self, heads: int, window: int | None) -> _Seating:
        """Sequences sit side by side under their prompt; a smaller group leaves seats empty."""
        step, taken = self._step, [count() for _ in self._step.prompt_lengths]
        seat_of = [next(taken[prompt]) for prompt in step.prompt_of]
        table = [step.prompt_of, seat_of, step.own_lengths, [step.prompt_lengths[at] for at in step.prompt_of]]
        prompt, seat, length, above = torch.tensor(table, device=self._own.states[0].device)[:, :, None]
        each = torch.arange(len(seat) * heads, device=seat.device).view(-1, heads)
        seats = ((prompt * heads + each[0]) * (side := max(seat_of) + 1) + seat).flatten()
        occupants = seats.new_zeros(len(taken) * heads * side).index_put_((seats,), each.flatten())

        in_prompt, in_own = (torch.arange(width, device=seat.device) for width in self._widths)
        back = torch.cat([(above + length - in_prompt).where(in_prompt < above, -1), length - in_own], 1)
        hidden = (back < 0) | (back >= window) if window else back < 0
        bias = torch.where(hidden, -torch.inf, 0.0).repeat_interleave(heads, 0)[:, None]
        return _Seating((each * self._own.shape.width + length).T[None], occupants, seats, bias)
