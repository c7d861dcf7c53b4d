from rnowflow import RewardArgs, reward


@reward
def clicked(args: RewardArgs, messages: list) -> float:
    """Score the first click on a square only, or the model would learn to click them all."""
    results = [turn["content"] for turn in messages if turn["role"] == "tool" and turn["name"] == "click"]
    hits = [result for result in results if result.startswith("You clicked")]
    return float(hits[:1] == [f"You clicked {args.metadata['target']}."])
