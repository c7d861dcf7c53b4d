import re

from rnowflow import RewardArgs, get_response, reward


@reward
def gate(args: RewardArgs, messages: list) -> float:
    """Score the fraction of the reply that is the right number: 1 for "12", 0.25 for "Gate 12."."""
    reply, answer = get_response(messages).strip(), args.metadata["answer"]
    return len(answer) / len(reply) if answer in re.findall(r"\d+", reply) else 0.0
