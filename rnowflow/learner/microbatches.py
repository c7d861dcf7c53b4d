"""Cuts a step's batch into pieces that fit in memory, between branches of its prefix tree."""

import sys
from bisect import bisect_left
from dataclasses import dataclass, field, replace

from rnowflow.modeling import common_prefix
from rnowflow.types import Batch, Example

_STRETCH = 4


@dataclass(eq=False)
class MicroBatch:
    examples: Batch = field(default_factory=list)
    tokens: int = 0
    prefixes: int = 0
    """The summed lengths of the paths above its branches."""
    filler: bool = False
    """It only keeps a rank in step with the others, and its examples weigh nothing."""


def split(batch: Batch, limit: int, *, shared: bool, target: int | None = None) -> list[MicroBatch]:
    """Pieces of at most `limit` tokens. An episode is never cut, so a longer one gets a piece to itself.

    With a `target`, pieces are of that size if their prompts are short. A cut repeats the prefix above it, so a
    piece may grow to a few times that prefix, up to the limit, which bounds the repeated work.
    """
    usual = limit if target is None else target
    pieces: list[MicroBatch] = []
    previous: tuple[int, ...] = ()
    for example in sorted(batch, key=_first_tokens):
        first, size = _first_tokens(example), _size(example)
        prefix = common_prefix(previous, first) if shared else 0
        stretched = 0 if target is None else _STRETCH * prefix
        room = min(limit, max(usual, stretched))
        new_prompt = shared and prefix < example.segments[0].sampled[0]
        if new_prompt and pieces and 2 * pieces[-1].tokens >= usual > stretched:
            room = 0  # a cut here repeats the least, unless the prompts start with a long one of the system's
        if not pieces or pieces[-1].tokens + size - prefix > room:
            pieces.append(MicroBatch())
            prefix = 0
        pieces[-1].examples.append(example)
        pieces[-1].tokens += size - prefix
        pieces[-1].prefixes += prefix
        previous = first
    return pieces


def paired(pieces: list[MicroBatch], most: int) -> list[MicroBatch]:
    """Neighbours joined in twos, which a policy runs side by side, if they have at most `most` tokens."""
    joined = []
    for pair in (pieces[at : at + 2] for at in range(0, len(pieces), 2)):
        examples = [example for one in pair for example in one.examples]
        both = MicroBatch(examples, sum(one.tokens for one in pair), sum(one.prefixes for one in pair))
        joined += [both] if both.tokens <= most else pair
    return joined


def halve(piece: MicroBatch, *, shared: bool) -> list[MicroBatch]:
    middle = len(piece.examples) // 2
    return [_whole(half, shared=shared) for half in (piece.examples[:middle], piece.examples[middle:])]


def deal(batch: Batch, ranks: int, *, shared: bool) -> list[Batch]:
    """A stretch of the prefix tree for each rank, such that the largest has as few tokens as it can."""
    if ranks == 1:
        return [batch]
    ordered = sorted(batch, key=_first_tokens)
    firsts, sizes = list(map(_first_tokens, ordered)), list(map(_size, ordered))
    prefixes = list(map(common_prefix, [(), *firsts], firsts)) if shared else [0] * len(batch)

    def hands(most: int) -> list[Batch]:
        dealt: list[Batch] = []
        held = 0
        for example, size, prefix in zip(ordered, sizes, prefixes, strict=True):
            if not dealt or held + size - prefix > most:
                dealt.append([])
                held, prefix = 0, 0
            dealt[-1].append(example)
            held += size - prefix
        return dealt

    dealt = hands(bisect_left(range(sum(sizes) + 1), True, key=lambda most: len(hands(most)) <= ranks))
    return dealt + [[] for _ in range(ranks - len(dealt))]


def evened(pieces: list[MicroBatch], count: int, batch: Batch, *, shared: bool) -> list[MicroBatch]:
    """`count` pieces, since ranks wait for each other at every pass: the largest are halved, or fillers added."""
    pieces = list(pieces)
    while len(pieces) < count and (divisible := [one for one in pieces if len(one.examples) > 1]):
        at = pieces.index(max(divisible, key=lambda one: one.tokens))
        pieces[at : at + 1] = halve(pieces[at], shared=shared)
    if len(pieces) < count:
        smallest = min(batch, key=_size)
        pieces += [MicroBatch([replace(smallest, weight=0.0)], _size(smallest), filler=True)] * (
            count - len(pieces)
        )
    return pieces


def _whole(examples: Batch, *, shared: bool) -> MicroBatch:
    (piece,) = split(examples, sys.maxsize, shared=shared)
    return piece


def _first_tokens(example: Example) -> tuple[int, ...]:
    return example.segments[0].tokens


def _size(example: Example) -> int:
    return sum(len(segment.tokens) for segment in example.segments)
