"""Finds the rules and topics that match a symptom described in words. This needs no run and no network."""

import math
import re
from collections import Counter
from dataclasses import asdict
from typing import Any

from rnowflow.doctor.diagnosis import rules
from rnowflow.doctor.topics import TOPICS

_MAX_MATCHES = 3
_STOP_WORD = re.compile(
    "a|an|and|are|do|does|for|how|i|in|is|it|my|of|on|or|should|the|to|what|when|which|why|with"
)
_SUFFIX = re.compile(r"(?<=\w{3})(?:ing|ed|es|s|e)$")


def entries() -> list[dict[str, Any]]:
    """Return every rule and topic in the form that `look_up` returns."""
    rule_entries = [
        {
            "id": name,
            "summary": rule.summary,
            "keywords": rule.keywords,
            "advice": [f"{cause.text} {cause.fix}" for cause in rule.causes],
            "source": rule.source and asdict(rule.source),
        }
        for name, rule in rules().items()
    ]
    return [*rule_entries, *map(asdict, TOPICS)]


def look_up(description: str) -> list[dict[str, Any]]:
    """Return the few entries that best match `description`. Rare words weigh more, as in TF-IDF."""
    known = entries()
    vocabularies = [_word_stems(f"{entry['id']} {entry['summary']} {entry['keywords']}") for entry in known]
    counts, query = Counter(word for words in vocabularies for word in words), _word_stems(description)
    scores = [
        sum(math.log(1 + len(known) / counts[word]) for word in query & words) + 100 * (entry["id"] == description)
        for entry, words in zip(known, vocabularies, strict=True)
    ]
    ranked = sorted(zip(scores, known, strict=True), key=lambda pair: -pair[0])[:_MAX_MATCHES]
    return [entry for score, entry in ranked if score > 0.7 * max(scores)]


def _word_stems(text: str) -> set[str]:
    words = re.findall(r"[a-z0-9@]+", text.casefold().replace("\u2019", "'").replace("n't", " not"))
    return {_SUFFIX.sub("", word) for word in words if not _STOP_WORD.fullmatch(word)}
