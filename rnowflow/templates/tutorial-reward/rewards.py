import json
import re

from rnowflow import RewardArgs, get_response, reward


@reward(precondition=True)
def has_object(args: RewardArgs, messages: list) -> float:
    """A precondition: if it gives 0, the total is 0 and the other rewards don't run."""
    return float(first_object(get_response(messages)) is not None)


@reward
def fields(args: RewardArgs, messages: list) -> float:
    """Partial credit: the share of the fields that are right."""
    said, wanted = json.loads(first_object(get_response(messages))), args.metadata["fields"]
    return sum(said.get(key) == value for key, value in wanted.items()) / len(wanted)


@reward
def nothing_else(args: RewardArgs, messages: list) -> float:
    reply = get_response(messages).strip()
    return len(first_object(reply)) / len(reply)


def first_object(text: str) -> str | None:
    """Bad JSON gets a score of 0. An exception would count as a failure of the episode, and be reported."""
    for found in re.findall(r"\{[^{}]*\}", text):
        try:
            json.loads(found)
        except (ValueError, RecursionError):
            continue
        return found
    return None
