"""Aligns two tokenisations of one text, so that a teacher with another tokenizer can score a student's tokens."""

import math
from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

_CONTEXT_TOKENS = 4
_MAX_TOKENS_PER_CHARACTER = 8


def token_boundaries(tokens: Sequence[int], decode: Decode, text: str) -> dict[int, int]:
    """Map each offset in `text` at which a token ends to the number of tokens up to there.

    A token may hold part of a character, and its text may depend on the tokens before it, so each token is decoded
    together with a few of those.
    """
    counts, aligned, offset = {0: 0}, 0, 0
    for count in range(1, len(tokens) + 1):
        first = max(0, aligned - _CONTEXT_TOKENS)
        piece = decode(tokens[first:count])[len(decode(tokens[first:aligned])) :]
        if text.startswith(piece, offset):
            aligned, offset = count, offset + len(piece)
            counts[offset] = count
        elif count - aligned > _MAX_TOKENS_PER_CHARACTER:
            break  # the tokenizer has changed the text, so the remaining tokens can't be aligned
    return counts


def project_logprobs(
    student: Sequence[float], student_ends: dict[int, int], teacher: Sequence[float], teacher_ends: dict[int, int]
) -> list[float]:
    """Project the teacher's log-probabilities onto the student's tokens, up to their last common boundary.

    Between two common boundaries, the results sum to the teacher's log-probability of that span. The difference
    from the student's is spread evenly over the span's tokens.
    """
    projected: list[float] = []
    start = 0
    for offset in sorted(student_ends.keys() & teacher_ends.keys()):
        if span := student[len(projected) : student_ends[offset]]:
            gap = (math.fsum(teacher[start : teacher_ends[offset]]) - math.fsum(span)) / len(span)
            projected += [logprob + gap for logprob in span]
            start = teacher_ends[offset]
    return projected
