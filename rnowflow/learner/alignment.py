"""Compares two tokenisations of one text over the spans where they meet."""

import math
from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

_CONTEXT = 4
_LONGEST_CHARACTER = 8


def boundaries(tokens: Sequence[int], decode: Decode, text: str) -> dict[int, int]:
    """How many tokens spell each start of `text` that some number of them spells exactly.

    A token may hold part of a character, and how it is spelt may depend on those before it, so each is decoded
    after a few others.
    """
    counts, done, offset = {0: 0}, 0, 0
    for count in range(1, len(tokens) + 1):
        first = max(0, done - _CONTEXT)
        piece = decode(tokens[first:count])[len(decode(tokens[first:done])) :]
        if text.startswith(piece, offset):
            done, offset = count, offset + len(piece)
            counts[offset] = count
        elif count - done > _LONGEST_CHARACTER:  # the tokenizer has changed the text, so the rest can't be placed
            break
    return counts


def transfer(
    student: Sequence[float], student_ends: dict[int, int], teacher: Sequence[float], teacher_ends: dict[int, int]
) -> list[float]:
    """The teacher's log-probabilities on the student's tokens, as far as the last place where both end a token.

    Over each span they sum to the teacher's own, and the difference from the student's is shared equally.
    """
    moved: list[float] = []
    start = 0
    for offset in sorted(student_ends.keys() & teacher_ends.keys()):
        if own := student[len(moved) : student_ends[offset]]:
            gap = (math.fsum(teacher[start : teacher_ends[offset]]) - math.fsum(own)) / len(own)
            moved += [logprob + gap for logprob in own]
            start = teacher_ends[offset]
    return moved
