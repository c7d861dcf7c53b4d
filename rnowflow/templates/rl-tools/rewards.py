import re

from rnowflow import RewardArgs, get_response, reward


@reward
def correct(args: RewardArgs, messages: list) -> float:
    """Score 1 if the episode ends with a reply whose last number is the answer."""
    numbers = re.findall(r"\d+", get_response(messages).replace(",", ""))
    return float(messages[-1]["role"] == "assistant" and numbers[-1:] == [args.metadata["answer"]])


@reward(weight=0.1, decides_pass=False)
def wordy(args: RewardArgs, messages: list) -> float:
    """Penalize padding around a right answer, so that a model that is always right still has a signal."""
    reply = get_response(messages).strip()
    return len(args.metadata["answer"]) / len(reply) - 1 if correct(args, messages) else 0.0
