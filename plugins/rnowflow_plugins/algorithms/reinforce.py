"""REINFORCE++: the return with the KL penalty in the reward, whitened over the batch. It needs no groups."""

from collections.abc import Sequence
from dataclasses import dataclass

from rnowflow.api import Algorithm, Episode, Group, PolicyGradient, gae, per_token, token_rewards, whitened


@dataclass(frozen=True, kw_only=True)
class Reinforce(PolicyGradient):
    """REINFORCE++, whose only baseline is the batch's mean return."""

    @property
    def min_group_size(self) -> int:
        return 1

    @property
    def kl_in_loss(self) -> float:
        return 0.0

    def advantages(self, groups: Sequence[Group]) -> list[list[float]]:
        episodes = [episode for group in groups for episode in group.episodes]
        rewards = [token_rewards(episode, self.kl_penalty_coef) for episode in episodes]
        return whitened([gae(row, [0.0] * len(row)) for row in rewards])

    def weights(self, episodes: Sequence[Episode]) -> list[float]:
        return per_token(episodes)


def rnowflow_algorithms() -> dict[str, type[Algorithm]]:
    return {"reinforce": Reinforce}
