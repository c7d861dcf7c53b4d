import json
import re

from rnowflow import RewardArgs, get_response, reward


@reward(precondition=True)
def has_object(args: RewardArgs, messages: list) -> float:
    """Score 1 if the reply has a JSON object. If this precondition scores 0, so does the whole episode."""
    return float(first_object(get_response(messages)) is not None)


@reward
def fields(args: RewardArgs, messages: list) -> float:
    """Give partial credit: the fraction of the fields that are right."""
    predicted, expected = json.loads(first_object(get_response(messages))), args.metadata["fields"]
    return sum(predicted.get(key) == value for key, value in expected.items()) / len(expected)


@reward
def nothing_else(args: RewardArgs, messages: list) -> float:
    reply = get_response(messages).strip()
    return len(first_object(reply)) / len(reply)


def first_object(text: str) -> str | None:
    """Return the first valid JSON object, or None. Raising would fail the episode instead of scoring it 0."""
    for found in re.findall(r"\{[^{}]*\}", text):
        try:
            json.loads(found)
        except (ValueError, RecursionError):
            continue
        return found
    return None
