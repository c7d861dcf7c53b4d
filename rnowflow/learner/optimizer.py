"""AdamW with gradient clipping, in float32 whatever the weights' precision, on this rank's part of the weights."""

import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from rnowflow.modeling.ranks import ALONE, Ranks, is_sharded, local

log = logging.getLogger(__name__)

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """bfloat16 would round most updates away, so such weights follow a float32 copy.

    Each rank saves its own rows of a sharded state, and any number of ranks can load them.
    """

    def __init__(
        self, weights: Iterable[Tensor], learning_rate: float, max_grad_norm: float, ranks: Ranks = ALONE
    ) -> None:
        self.weights = list(weights)
        self.learning_rate, self._max_grad_norm, self._ranks = learning_rate, max_grad_norm, ranks
        self._own = list(map(local, self.weights))
        self._exact = [one if one.dtype == torch.float32 else one.detach().float() for one in self._own]
        self._copies = [
            (one, exact) for one, exact in zip(self._own, self._exact, strict=True) if one is not exact
        ]
        self._adam = torch.optim.AdamW(self._exact, lr=learning_rate, weight_decay=0.0, fused=True)

    def zero_grad(self) -> None:
        self._adam.zero_grad()

    def accumulate(self, loss: Tensor) -> None:
        """Add the loss's gradient. Nothing changes until all is allocated, so a failed attempt leaves no trace."""
        gradients = [
            (exact, gradient.float().contiguous() if exact.grad is None else gradient)
            for exact, gradient in zip(self._exact, self._gradients(loss), strict=True)
            if gradient is not None
        ]
        for exact, gradient in gradients:
            exact.grad = gradient if exact.grad is None else exact.grad.add_(gradient)

    @torch.no_grad()
    def step(self, pace: float) -> float:
        """Update at `pace` times the learning rate, and return the gradient's norm before clipping."""
        norm = self._combine_gradients()
        if not math.isfinite(norm):
            log.warning("The gradient is not finite, so the update was skipped. Try a lower learning rate.")
            return norm
        clip_grads_with_norm_(self._exact, self._max_grad_norm, torch.tensor(norm))
        self._adam.param_groups[0]["lr"] = pace * self.learning_rate
        self._adam.step()
        for weight, exact in self._copies:
            weight.copy_(exact)
        return norm

    def save(self, file: Path, *, with_weights: bool = False) -> None:
        """Without `with_weights`, only those are saved that the model's own files would round."""
        ranks, saved = self._ranks, self._adam.state_dict()
        saved["weights"] = [exact.detach() for exact in self._exact] if with_weights or self._copies else []
        if any(map(is_sharded, self.weights)):
            saved["sharded"] = list(map(is_sharded, self.weights))
            torch.save(saved, file.with_stem(f"{file.stem}-{ranks.rank + 1:05d}-of-{ranks.size:05d}"))
        elif ranks.leads:
            torch.save(saved, file)

    @torch.no_grad()
    def load(self, file: Path) -> None:
        files = sorted(file.parent.glob(f"{file.stem}-*-of-*{file.suffix}")) or [file]
        parts = [torch.load(part, map_location="cpu", weights_only=True, mmap=True) for part in files]
        first = parts[0]

        def own(index: int, pieces: list[Tensor]) -> Tensor:
            pieces = pieces if "sharded" in first and first["sharded"][index] else pieces[:1]
            return _rows_of(pieces, self._ranks.own_rows(self.weights[index]), self._exact[index].device)

        for index in range(len(first["weights"])):
            self._exact[index].copy_(own(index, [part["weights"][index] for part in parts]))
            self._own[index].copy_(self._exact[index])
        state = {
            index: {name: own(index, [part["state"][index][name] for part in parts]) for name in _MOMENTS}
            | {"step": saved["step"].clone()}
            for index, saved in first["state"].items()
        }
        self._adam.load_state_dict({"state": state, "param_groups": first["param_groups"]})

    def _gradients(self, loss: Tensor) -> Sequence[Tensor | None]:
        if not any(map(is_sharded, self.weights)):
            return torch.autograd.grad(loss, self.weights, allow_unused=True)
        loss.backward()
        found = []
        for weight in self.weights:
            gradient, weight.grad = weight.grad, None
            # FSDP averages over the ranks, and the examples' weights already hold all the averaging.
            averaged = gradient is not None and is_sharded(weight)
            found.append(local(gradient).float() * self._ranks.size if averaged else gradient)
        return found

    def _combine_gradients(self) -> float:
        """Sum over the ranks what FSDP has not, and return the whole gradient's norm."""
        spread: list[Tensor] = []
        repeated: list[Tensor] = []
        for weight, exact in zip(self.weights, self._exact, strict=True):
            if exact.grad is None and self._ranks.size > 1:  # another rank may have one
                exact.grad = torch.zeros_like(exact)
            if exact.grad is not None:
                (spread if is_sharded(weight) else repeated).append(exact.grad)
        self._ranks.add_up(repeated)
        parts = self._ranks.collect(get_total_norm(spread).item()) if spread else []
        return math.hypot(get_total_norm(repeated).item(), *parts)


def _rows_of(pieces: Sequence[Tensor], rows: slice, device: torch.device) -> Tensor:
    """Copy `torch.cat(pieces)[rows]` to the device, reading no other rows."""
    if pieces[0].ndim == 0:
        return pieces[0].to(device, copy=True)
    start, stop, _ = rows.indices(sum(map(len, pieces)))
    taken = []
    for piece in pieces:
        taken.append(piece[max(start, 0) : max(stop, 0)].to(device))
        start, stop = start - len(piece), stop - len(piece)
    return torch.cat(taken)
