import re

from rnowflow import RewardArgs, get_response, reward


@reward
def correct(args: RewardArgs, messages: list) -> float:
    """Score 1 if the episode ends with a reply whose last number is the answer."""
    numbers = re.findall(r"\d+", get_response(messages).replace(",", ""))
    return float(messages[-1]["role"] == "assistant" and numbers[-1:] == [args.metadata["answer"]])
