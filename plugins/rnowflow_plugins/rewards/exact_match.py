"""`reward=exact_match`: 1 if the reply equals the row's answer, ignoring surrounding whitespace."""

from dataclasses import dataclass

from rnowflow import RewardArgs, get_response
from rnowflow.api import Message, Reward
from rnowflow_plugins.rewards.metadata import accepted_texts


@dataclass(frozen=True, kw_only=True)
class ExactMatch(Reward):
    """Compares the whole reply with the gold answer, as text."""

    answer_match = "exact"

    field: str = "answer"
    """The metadata key that holds the answer, or a list of acceptable answers."""

    def score(self, args: RewardArgs, messages: list[Message]) -> float:
        return float(get_response(messages).strip() in accepted_texts(args, self.field))


def rnowflow_rewards() -> dict[str, type[Reward]]:
    return {"exact_match": ExactMatch}
