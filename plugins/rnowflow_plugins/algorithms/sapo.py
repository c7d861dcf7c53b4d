"""SAPO: a sigmoid gate in place of the clip, closing sooner on negative advantages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rnowflow.api import Algorithm, LossInputs, PolicyGradient

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class SAPO(PolicyGradient):
    """Soft Adaptive Policy Optimization, which gates each token's ratio smoothly."""

    kl_penalty_coef: float = 0.0

    def surrogate(self, inputs: LossInputs) -> Tensor:
        ratio = (inputs.logprobs - inputs.old_logprobs).exp()
        tau = ratio.new_tensor(1.0).where(inputs.advantages > 0, 1.05)
        return -inputs.advantages * (4 / tau) * (tau * (ratio - 1)).sigmoid()


def rnowflow_algorithms() -> dict[str, type[Algorithm]]:
    return {"sapo": SAPO}
