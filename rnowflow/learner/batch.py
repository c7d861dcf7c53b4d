"""Applies an algorithm to a step's groups."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import mean
from typing import TypeVar

from rnowflow.interfaces import Algorithm
from rnowflow.losses.failures import with_failure_totals
from rnowflow.types import Batch, Episode, Example, Group

Item = TypeVar("Item")


def is_trainable(episode: Episode) -> bool:
    """A failed episode is trained on, unless it failed before its first token."""
    return episode.error is None and (episode.failure is None or episode.length > 0)


def accepted(algorithm: Algorithm, groups: Sequence[Group]) -> list[Group]:
    """The groups to train on, each without the episodes that are left out."""
    kept = (Group(group.entry, list(filter(is_trainable, group.episodes))) for group in groups)
    return [group for group in kept if group.episodes and algorithm.accepts(group)]


def make_batch(algorithm: Algorithm, groups: Sequence[Group]) -> Batch:
    """Whatever the algorithm, a failed episode ranks below or level with the scored ones of its group."""
    if not groups:
        return []
    lowest = min([0.0, *(episode.reward for group in groups for episode in group.episodes if episode.scored)])
    shaped = [_shaped(algorithm, group, lowest) for group in groups]
    episodes = [episode for group in shaped for episode in group.episodes]
    advantages = algorithm.advantages(shaped)
    if [len(row) for row in advantages] != [episode.length for episode in episodes]:
        raise TypeError(f"{type(algorithm).__name__}.advantages must return one number per sampled token")
    rows = iter(advantages)
    advantages = [row for group in shaped for row in _failures_last(group, [next(rows) for _ in group.episodes])]
    return [
        Example(
            episode.segments,
            row,
            weight,
            reference_logprobs=episode.reference_logprobs,
            values=episode.values,
            returns=None if episode.values is None else algorithm.returns(episode),
        )
        for episode, row, weight in zip(episodes, advantages, algorithm.weights(episodes), strict=True)
    ]


def _shaped(algorithm: Algorithm, group: Group, lowest_in_step: float) -> Group:
    """A group with no scored episode takes its floor from the step, since some baselines span all groups."""
    any_scored = any(episode.scored for episode in group.episodes)
    episodes = with_failure_totals(group.episodes, 0.0 if any_scored else lowest_in_step)
    episodes = [replace(episode, reward=algorithm.shape(episode)) for episode in episodes]
    floor = min((episode.reward for episode in episodes if episode.scored), default=math.inf)
    return Group(
        group.entry,
        [
            episode if episode.scored else replace(episode, reward=min(episode.reward, floor))
            for episode in episodes
        ],
    )


def _failures_last(group: Group, advantages: list[list[float]]) -> list[list[float]]:
    """Lower a failed episode's advantages until their mean is at most that of any scored episode.

    A low total is not always enough: a critic, a teacher or a KL term also differs from episode to episode.
    """
    if len({episode.scored for episode in group.episodes}) < 2:
        return advantages
    means = [mean(row) for row in advantages]  # exact, so that a tie stays a tie
    floor = min(level for level, episode in zip(means, group.episodes, strict=True) if episode.scored)
    return [
        row if episode.scored or level <= floor else [value - level + floor for value in row]
        for episode, row, level in zip(group.episodes, advantages, means, strict=True)
    ]


def minibatches(batch: Batch, count: int) -> list[Batch]:
    """Consecutive slices, which keeps groups and their prefixes together. Their losses average to the batch's."""
    slices = shares(batch, count)
    return [[replace(example, weight=example.weight * len(slices)) for example in some] for some in slices]


def shares(items: Sequence[Item], most: int) -> list[Sequence[Item]]:
    """Consecutive, about equal, and none of them empty."""
    count = min(most, len(items))
    return [items[len(items) * at // count : len(items) * (at + 1) // count] for at in range(count)]
