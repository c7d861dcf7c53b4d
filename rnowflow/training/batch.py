"""Applies an algorithm to a step's groups."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from rnowflow.parts import Algorithm
from rnowflow.types import Batch, Example, Group

Item = TypeVar("Item")


def accepted(algorithm: Algorithm, groups: Sequence[Group]) -> list[Group]:
    """The groups to train on, each without its unscored episodes."""
    scored = (Group(group.entry, [one for one in group.episodes if one.error is None]) for group in groups)
    return [group for group in scored if group.episodes and algorithm.accepts(group)]


def make_batch(algorithm: Algorithm, groups: Sequence[Group]) -> Batch:
    if not groups:
        return []
    shaped = [
        Group(group.entry, [replace(episode, reward=algorithm.shape(episode)) for episode in group.episodes])
        for group in groups
    ]
    episodes = [episode for group in shaped for episode in group.episodes]
    advantages = algorithm.advantages(shaped)
    if [len(row) for row in advantages] != [episode.length for episode in episodes]:
        raise TypeError(f"{type(algorithm).__name__}.advantages must return one number per sampled token")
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


def minibatches(batch: Batch, count: int) -> list[Batch]:
    """Consecutive slices, which keeps groups and their prefixes together. Their losses average to the batch's."""
    slices = shares(batch, count)
    return [[replace(example, weight=example.weight * len(slices)) for example in some] for some in slices]


def shares(items: Sequence[Item], most: int) -> list[Sequence[Item]]:
    """Consecutive, about equal, and none of them empty."""
    count = min(most, len(items))
    return [items[len(items) * at // count : len(items) * (at + 1) // count] for at in range(count)]
