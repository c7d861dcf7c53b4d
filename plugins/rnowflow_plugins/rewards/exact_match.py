"""`reward=exact_match`: 1 if the reply is the entry's answer, give or take surrounding white space."""

from dataclasses import dataclass

from rnowflow import RewardArgs, get_response
from rnowflow.api import Message, Reward
from rnowflow_plugins.rewards.metadata import accepted_texts


@dataclass(frozen=True, kw_only=True)
class ExactMatch(Reward):
    """Compares the whole reply with the gold answer, as text."""

    field: str = "answer"
    """The key of the entry's metadata that holds the answer, or a list of acceptable ones."""

    def score(self, args: RewardArgs, messages: list[Message]) -> float:
        return float(get_response(messages).strip() in accepted_texts(args, self.field))


def rnowflow_rewards() -> dict[str, type[Reward]]:
    return {"exact_match": ExactMatch}
