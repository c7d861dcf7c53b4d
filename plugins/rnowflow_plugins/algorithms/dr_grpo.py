"""Dr. GRPO: GRPO without the two normalisations that bias it, by the group's standard deviation and by length."""

from collections.abc import Sequence
from dataclasses import dataclass

from rnowflow.api import Algorithm, Episode, PolicyGradient, centered


@dataclass(frozen=True, kw_only=True)
class DrGRPO(PolicyGradient):
    """GRPO with mean-centred advantages, and a loss that is divided by the constant token limit."""

    kl_penalty_coef: float = 0.0

    def compare(self, rewards: Sequence[float]) -> list[float]:
        return centered(rewards)

    def weights(self, episodes: Sequence[Episode]) -> list[float]:
        return [1 / (len(episodes) * episode.token_limit) for episode in episodes]


def rnowflow_algorithms() -> dict[str, type[Algorithm]]:
    return {"dr_grpo": DrGRPO}
