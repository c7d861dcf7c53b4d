"""The cache as ordinary tensors, and the attention of one decoding step over them.

Attention runs over the prompt and over a sequence's own tokens separately, and joins them by their log-sum-exps,
so a group reads its prompt in one matrix product.
"""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor

from rnowflow_plugins.engines.torch.cache import Cache, Shape, States, Step, Store

_FEW_KEYS = 256  # up to here, the fused kernel spends most of its time setting itself up


class _Tensors(Store):
    """A tensor of (rows, heads, width, dim) for each state."""

    def __init__(self) -> None:
        self.states: list[Tensor] = []
        self.shape = Shape(0, 0)

    def resize(self, shape: Shape, like: Sequence[Tensor]) -> None:
        if shape == self.shape:
            return
        kept = slice(min(shape.rows, self.shape.rows)), slice(None), slice(min(shape.width, self.shape.width))
        for index, model in enumerate(like):
            # Zeros, because a masked NaN would still spoil the product it is in.
            resized = model.new_zeros(shape.rows, model.shape[0], shape.width, model.shape[2])
            if index < len(self.states):
                resized[kept] = self.states[index][kept]
            self.states[index : index + 1] = [resized]
        self.shape = shape

    def read(self, row: int, length: int) -> list[Tensor]:
        return [state[row, :, :length] for state in self.states]

    def copy(self, row: int, length: int) -> list[Tensor]:
        return [state.clone() for state in self.read(row, length)]

    def write(self, row: int, states: States) -> None:
        for stored, state in zip(self.states, states, strict=True):
            stored[row, :, : state.shape[1]] = state


class DenseCache(Cache):
    """For any device and precision. It gives its memory back whenever it is empty."""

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


class _DenseStep:
    def __init__(self, prompts: _Tensors, own: _Tensors, step: Step) -> None:
        prompt_lengths, prompt_of, own_lengths = step.prompt_lengths, step.prompt_of, step.own_lengths
        device = own.states[0].device
        self._prompts, self._own = prompts, own
        self._state_index = count(0, 2)
        self._prompt_width, self._own_width = max(prompt_lengths), max(own_lengths) + 1

        # Sequences sit side by side under their prompt; a smaller group leaves seats empty.
        taken = [0] * len(prompt_lengths)
        seats = []
        for prompt in prompt_of:
            seats.append(taken[prompt])
            taken[prompt] += 1
        self._seating = len(prompt_lengths), max(taken)
        self._prompt_of, self._seats, self._own_lengths, self._prompt_lengths = (
            torch.tensor(values, device=device) for values in (prompt_of, seats, own_lengths, prompt_lengths)
        )
        self._rows = torch.arange(len(prompt_of), device=device)
        self._occupants = self._rows.new_zeros(self._seating)
        self._occupants[self._prompt_of, self._seats] = self._rows
        self._biases: dict[int | None, tuple[Tensor, Tensor]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        at = next(self._state_index)
        rows, heads, dim = query.shape[2], key.shape[1], query.shape[3]
        prompts, seats = self._seating
        own_states, prompt_states = self._own.states[at : at + 2], self._prompts.states[at : at + 2]
        for stored, fresh in zip(own_states, (key, value), strict=True):
            stored[self._rows, :, self._own_lengths] = fresh[0].transpose(0, 1)

        # Query heads that share a key head become rows of one product.
        query = query[0].transpose(0, 1).reshape(rows, heads, -1, dim)
        if window not in self._biases:
            self._biases[window] = self._make_biases(window, query)
        prompt_bias, own_bias = self._biases[window]
        scale = dim**-0.5 if scale is None else scale

        keys, values = (state[:rows, :, : self._own_width] for state in own_states)
        own, own_mass = _attend(query, keys, values, own_bias, scale)
        keys, values = (state[:prompts, :, : self._prompt_width] for state in prompt_states)
        seated = query[self._occupants].transpose(1, 2).reshape(prompts, heads, -1, dim)
        shared, shared_mass = (
            result.unflatten(2, (seats, -1))[self._prompt_of, :, self._seats]
            for result in _attend(seated, keys, values, prompt_bias, scale)
        )
        output = own.lerp_(shared, (shared_mass - own_mass).sigmoid_().unsqueeze(-1).to(own.dtype))
        return output.reshape(1, rows, -1, output.shape[-1]).transpose(1, 2)

    def _make_biases(self, window: int | None, query: Tensor) -> tuple[Tensor, Tensor]:
        def bias(width: int, newest: Tensor, position: Tensor) -> Tensor:
            columns = torch.arange(width, device=query.device)
            hidden = columns > newest[..., None]
            if window is not None:
                hidden = hidden | (columns <= position[..., None] - window)
            # Finite, since a window may hide the whole prompt, which must then weigh 0 and not NaN.
            return query.new_zeros(hidden.shape).masked_fill_(hidden, -1e30)[:, None]

        lengths, own = self._prompt_lengths[:, None], self._own_lengths[:, None]
        seated = self._own_lengths[self._occupants].repeat_interleave(query.shape[2], dim=1)
        return bias(self._prompt_width, lengths - 1, lengths + seated), bias(self._own_width, own, own)


def _attend(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Attention's output, and the log of its softmax's denominator."""
    if query.is_cpu and keys.shape[-1] == values.shape[-1] and keys.shape[-2] > _FEW_KEYS:
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        return fused(query, keys, values, attn_mask=bias, scale=scale)  # type: ignore[no-any-return]
    scores = bias.add((query @ keys.mT).float(), alpha=scale)
    weights = scores.softmax(-1)
    return weights.to(values.dtype) @ values, scores.amax(-1).sub_(weights.amax(-1).log_())
