from rnowflow import RewardArgs, get_response, reward


@reward
def city_only(args: RewardArgs, messages: list[dict[str, str]]) -> float:
    """Score the fraction of the reply that is the right city. Partial credit gives a learning signal."""
    reply, city = get_response(messages).strip(), args.metadata["city"]
    return len(city) / len(reply) if city in reply else 0.0
