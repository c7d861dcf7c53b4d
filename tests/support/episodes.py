"""Builds small episodes and groups for tests."""

from rnowflow.api import Entry, Episode, Group, Segment
from rnowflow.registry import registry

ALGORITHMS = {name: offer.part for name, offer in registry().offers["algorithm"].items()}
RL = [name for name, part in ALGORITHMS.items() if part.dataset_type == "rl"]


def episode(reward, completion=(5, 2), prompt=(1, 4), limit=32, **fields):
    sampled = list(range(len(prompt), len(prompt) + len(completion)))
    segment = Segment(tokens=(*prompt, *completion), sampled=sampled, logprobs=[0.0] * len(sampled), versions=[])
    return Episode(segments=[segment], messages=[], ended="stop", token_limit=limit, reward=reward, **fields)


def group(*episodes):
    return Group(Entry(index=0, line=1, messages=[], rewards=[]), list(episodes))
