"""The interface of a reward that a plugin provides."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

from rnowflow.sdk import RewardArgs
from rnowflow.types import Message

AnswerMatch = Literal["exact", "final_answer", "meaning"]


class Reward(ABC):
    """A reward that needs no code in the project. It runs in a worker process, like those of `rewards.py`."""

    answer_match: ClassVar[AnswerMatch | None] = None
    """How the reward compares a reply with `metadata.answer`, if it does.

    - "exact": the whole reply must equal the answer.
    - "final_answer": the reply may show its working, and its final answer must equal a short answer.
    - "meaning": the reply must agree with the answer, which may be a long text, or absent.

    `data convert` uses this to choose a reward for the data, and to refuse rows that no reply could get right.
    """
    stochastic: ClassVar[bool] = False
    """Whether the same episode may get different scores, as from an LLM judge.

    If so, a share of the episodes is scored twice to measure the noise (see `doctor.rescore_share`).
    """

    @abstractmethod
    def score(self, args: RewardArgs, messages: list[Message]) -> float:
        """Return the reward of an episode. `messages` is the whole conversation, with the model's turns."""
