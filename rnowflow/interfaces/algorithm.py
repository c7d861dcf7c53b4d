"""The part that turns rewards into a loss."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from rnowflow.types import Episode, Group, LossInputs

if TYPE_CHECKING:
    import torch


class Algorithm(ABC):
    """Pure functions from rewards to a loss. An algorithm knows nothing of engines, devices or files."""

    dataset_type: ClassVar[str] = "rl"

    @property
    def min_group_size(self) -> int:
        return 1

    @property
    def passes(self) -> tuple[int, int]:
        """How many epochs a step makes over its batch, and in how many minibatches, each with one update."""
        return 1, 1

    @property
    def needs(self) -> frozenset[str]:
        """Any of "reference", "teacher" and "critic", which fill the fields of Episode, and "entropy"."""
        return frozenset()

    @property
    def max_resamples(self) -> int:
        """How many times a step may draw new entries to replace the groups that `accepts` rejects."""
        return 0

    def accepts(self, group: Group) -> bool:
        return True

    def shape(self, episode: Episode) -> float:
        """The reward that `advantages` sees. Logged rewards stay as the project scored them."""
        return episode.reward

    @abstractmethod
    def advantages(self, groups: Sequence[Group]) -> list[list[float]]:
        """For each episode of each group, in order, one advantage per sampled token."""

    def returns(self, episode: Episode) -> list[float]:
        """With a critic: what it should have predicted before each sampled token."""
        raise NotImplementedError(f"{type(self).__name__} needs a critic, so it must define `returns`")

    def value_loss(self, values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor) -> torch.Tensor:
        """With a critic: its loss for each sampled token of an episode. It is averaged over tokens."""
        return (values - returns).square() / 2

    def contributes(self, advantages: Sequence[float]) -> bool:
        """False where an episode's loss has no gradient, which spares its forward and backward pass."""
        return True

    @abstractmethod
    def loss(self, inputs: LossInputs) -> torch.Tensor:
        """One loss per sampled token of an episode."""

    @abstractmethod
    def weights(self, episodes: Sequence[Episode]) -> list[float]:
        """How the step's loss is averaged: the factor on each episode's summed token losses."""
