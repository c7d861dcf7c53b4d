"""Unbiased estimators of pass@k and majority@k for one entry, from k or more attempts at it."""

import itertools
import math
import random
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

_MAX_SUBSETS = 256
_BOXED = re.compile(r"\\boxed\s*\{")
_MARKED_ANSWER = re.compile(
    r"<answer>(.*?)</answer>|^(?:####|(?:final )?answer:)([^\n]*)", re.IGNORECASE | re.MULTILINE | re.DOTALL
)


def pass_at(k: int, passed: Sequence[bool]) -> float:
    """Return the probability that at least one of k attempts, drawn without replacement, passed."""
    return 1 - math.comb(passed.count(False), k) / math.comb(len(passed), k)


def majority_at(k: int, answers: Sequence[str], passed: Sequence[bool]) -> float:
    """Return the probability that the most common answer of k attempts passes. Ties are broken at random."""
    attempts = list(zip(answers, passed, strict=True))
    if math.comb(len(attempts), k) <= _MAX_SUBSETS:
        return fmean(map(_vote, itertools.combinations(attempts, k)))
    rng = random.Random(0)
    return fmean(_vote(rng.sample(attempts, k)) for _ in range(_MAX_SUBSETS))


def extract_answer(reply: str, pattern: str | None = None) -> str:
    """Return the normalised answer that a reply votes for. An empty answer is no vote."""
    if pattern:
        found = [match[1 if match.re.groups else 0] or "" for match in re.finditer(pattern, reply)] or [""]
    else:
        found = (
            _last_boxed(reply)
            or [match[1] or match[2] or "" for match in _MARKED_ANSWER.finditer(reply)]
            or [reply]
        )
    return " ".join(found[-1].casefold().split()).rstrip(".")


def _vote(attempts: Sequence[tuple[str, bool]]) -> float:
    """Return the share of passes among the attempts whose answer has the most votes."""
    votes = Counter(answer for answer, _ in attempts if answer)
    top_count = max(votes.values(), default=0)
    return fmean(passed for answer, passed in attempts if votes[answer] == top_count)


def _last_boxed(reply: str) -> list[str]:
    """Return the content of the reply's last LaTeX box as a list of one, or an empty list if there is none."""
    for box in list(_BOXED.finditer(reply))[-1:]:
        depth = 1
        for end in range(box.end(), len(reply)):
            depth += (reply[end] == "{") - (reply[end] == "}")
            if depth == 0:
                return [reply[box.end() : end]]
    return []
