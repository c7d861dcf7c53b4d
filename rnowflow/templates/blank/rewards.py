import re
from collections import Counter

from rnowflow import RewardArgs, get_response, reward


@reward
def matches(args: RewardArgs, messages: list) -> float:
    """Score the word overlap (F1) between the reply and the answer. Partial credit gives a learning signal."""
    predicted, expected = words(get_response(messages)), words(str(args.metadata["answer"]))
    return 2 * (predicted & expected).total() / max(1, predicted.total() + expected.total())


def words(text: str) -> Counter:
    return Counter(re.findall(r"-?\d+(?:[.,]\d+)*|\w+", text.casefold()))
