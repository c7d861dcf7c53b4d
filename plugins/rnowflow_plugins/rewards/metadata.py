"""Reads what the built-in rewards need from a row's metadata."""

import json
from typing import Any

from rnowflow import RewardArgs


def required(args: RewardArgs, key: str, setting: str = "field") -> Any:
    """Return `metadata[key]`. A row without it can't be scored, which is an error rather than a score of 0."""
    if args.metadata.get(key) is None:
        raise ValueError(f"the row's metadata has no {key!r}; add it, or set reward.{setting}")
    return args.metadata[key]


def gold_answers(args: RewardArgs, key: str, setting: str = "field") -> list[Any]:
    """Return the acceptable answers. A list in the metadata means that any one of its items is right."""
    gold = required(args, key, setting)
    if gold == []:
        raise ValueError(f"the row's {key} is an empty list; add an answer to it")
    return gold if isinstance(gold, list) else [gold]


def accepted_texts(args: RewardArgs, key: str, setting: str = "field") -> set[str]:
    """Return the acceptable answers as text. A non-string answer may be spelled as in Python or in JSON."""
    golds = gold_answers(args, key, setting)
    as_json = {json.dumps(gold, ensure_ascii=False) for gold in golds if not isinstance(gold, str)}
    return as_json | {str(gold).strip() for gold in golds}
