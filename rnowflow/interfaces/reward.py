"""The part that scores an episode without any code in the project."""

from abc import ABC, abstractmethod

from rnowflow.sdk import RewardArgs
from rnowflow.types import Message


class Reward(ABC):
    """A reward that a plugin provides. It runs in a worker process, as those of `rewards.py` do."""

    @abstractmethod
    def score(self, args: RewardArgs, messages: list[Message]) -> float: ...
