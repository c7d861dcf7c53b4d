"""CISPO: cap the importance weight instead of the update, so that every token keeps a gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rnowflow.api import Algorithm, Episode, LossInputs, PolicyGradient, per_token

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class CISPO(PolicyGradient):
    """REINFORCE with a capped, detached importance weight, averaged over the step's tokens."""

    kl_penalty_coef: float = 0.0

    def surrogate(self, inputs: LossInputs) -> Tensor:
        weight = (inputs.logprobs - inputs.old_logprobs).exp().clamp(max=5.0).detach()
        return -weight * inputs.advantages * inputs.logprobs

    def weights(self, episodes: Sequence[Episode]) -> list[float]:
        return per_token(episodes)


def rnowflow_algorithms() -> dict[str, type[Algorithm]]:
    return {"cispo": CISPO}
