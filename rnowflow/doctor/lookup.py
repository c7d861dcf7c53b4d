"""Finds the rules and topics that a description in words means. It needs no run and no network."""

import math
import re
from collections import Counter
from dataclasses import asdict
from typing import Any

from rnowflow.doctor.diagnosis import rules
from rnowflow.doctor.topics import TOPICS

_SHOWN = 3
_FILLER = re.compile("a|an|and|are|do|does|for|how|i|in|is|it|my|of|on|or|should|the|to|what|when|which|why|with")
_ENDING = re.compile(r"(?<=\w{3})(?:ing|ed|es|s|e)$")


def entries() -> list[dict[str, Any]]:
    of_rules = [
        {
            "id": name,
            "summary": rule.summary,
            "keywords": rule.keywords,
            "advice": [f"{cause.text} {cause.fix}" for cause in rule.causes],
            "source": rule.source and asdict(rule.source),
        }
        for name, rule in rules().items()
    ]
    return [*of_rules, *map(asdict, TOPICS)]


def look_up(description: str) -> list[dict[str, Any]]:
    """The best few. A word counts for more the fewer entries have it."""
    known = entries()
    vocabularies = [_words(f"{one['id']} {one['summary']} {one['keywords']}") for one in known]
    counts, asked = Counter(word for words in vocabularies for word in words), _words(description)
    scores = [
        sum(math.log(1 + len(known) / counts[word]) for word in asked & words) + 100 * (one["id"] == description)
        for one, words in zip(known, vocabularies, strict=True)
    ]
    ranked = sorted(zip(scores, known, strict=True), key=lambda pair: -pair[0])[:_SHOWN]
    return [one for score, one in ranked if score > 0.7 * max(scores)]


def _words(text: str) -> set[str]:
    words = re.findall(r"[a-z0-9@]+", text.casefold().replace("\u2019", "'").replace("n't", " not"))
    return {_ENDING.sub("", word) for word in words if not _FILLER.fullmatch(word)}
