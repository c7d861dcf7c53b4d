from rnowflow import RewardArgs, get_response, reward

MAX_LENGTH = 60


@reward
def brief(args: RewardArgs, messages: list) -> float:
    """Score 1 for up to MAX_LENGTH characters, and less for a longer reply."""
    length = len(get_response(messages).strip())
    return min(1.0, MAX_LENGTH / length) if length else 0.0
