"""Building blocks that turn rewards into advantages."""

import statistics
from collections.abc import Sequence

from rnowflow.types import Episode


def centered(rewards: Sequence[float]) -> list[float]:
    """Subtract the mean from each reward."""
    # statistics.mean is exact, so equal rewards give exactly 0 where sum() / n would leave rounding noise.
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def standardized(rewards: Sequence[float]) -> list[float]:
    """Subtract the mean from each reward, and divide by the sample standard deviation."""
    std = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
    return [deviation / (std + 1e-4) for deviation in centered(rewards)]


def whitened(rows: Sequence[Sequence[float]]) -> list[list[float]]:
    """Standardise per-token values over all tokens of all rows."""
    flat = iter(standardized([value for row in rows for value in row]))
    return [[next(flat) for _ in row] for row in rows]


def token_rewards(episode: Episode, kl_coef: float = 0.0) -> list[float]:
    """Return a reward per sampled token: a KL penalty on each, plus the episode's reward on the last."""
    rewards = [0.0] * episode.length
    if kl_coef:
        pairs = zip(episode.logprobs, episode.reference_logprobs or (), strict=True)
        rewards = [kl_coef * (reference - sampler) for sampler, reference in pairs]
    rewards[-1] += episode.reward
    return rewards


def gae(rewards: Sequence[float], values: Sequence[float], gamma: float = 1.0, lam: float = 1.0) -> list[float]:
    """Compute generalised advantage estimates. Only sampled tokens are steps, so tool results add no discount."""
    advantages, advantage, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + gamma * next_value - value + gamma * lam * advantage
        next_value = value
        advantages.append(advantage)
    return advantages[::-1]
