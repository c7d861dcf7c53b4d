"""Cuts a step's batch into pieces that fit in memory, between branches of its prefix tree."""

import math
import sys
from bisect import bisect_left
from dataclasses import dataclass, field, replace

import torch

from rnowflow.modeling import Policy, common_prefix, free_memory
from rnowflow.modeling.device import total_memory
from rnowflow.types import Batch, Example, Segment

_TARGET_TOKENS = {"cpu": 1536, "cuda": 16384}  # enough rows for matrix products to reach full speed
_STRETCH = 4
_GPU_SHARE = 0.8  # of free memory; the rest is for the head's chunks, temporaries and fragmentation
_RECOMPUTING_SHARE = 0.15  # of a piece's activations: the layers' inputs, and the layer being recomputed
_PROBE_TOKENS = 128


@dataclass(eq=False)
class MicroBatch:
    examples: Batch = field(default_factory=list)
    tokens: int = 0
    prefixes: int = 0
    """The summed lengths of the paths above its branches."""
    filler: bool = False
    """It only keeps a rank in step with the others, and its examples weigh nothing."""


def split(batch: Batch, limit: int, *, shared: bool, stretch: bool) -> list[MicroBatch]:
    """Pieces of at most `limit` tokens. An episode is never cut, so a longer one gets a piece to itself.

    A cut repeats the prefix above it. With `stretch`, a piece may grow to a few times that prefix instead,
    which bounds the repeated work however long the prompt is.
    """
    pieces: list[MicroBatch] = []
    previous: tuple[int, ...] = ()
    for example in sorted(batch, key=_first_tokens):
        first, size = _first_tokens(example), _size(example)
        prefix = common_prefix(previous, first) if shared else 0
        room = max(limit, _STRETCH * prefix) if stretch else limit
        new_prompt = shared and prefix < example.segments[0].sampled[0]
        if new_prompt and pieces and 2 * pieces[-1].tokens >= limit > _STRETCH * prefix * stretch:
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
    (piece,) = split(examples, sys.maxsize, shared=shared, stretch=False)
    return piece


def _first_tokens(example: Example) -> tuple[int, ...]:
    return example.segments[0].tokens


def _size(example: Example) -> int:
    return sum(len(segment.tokens) for segment in example.segments)


class Capacity:
    """How many tokens' activations fit in memory at once."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._on_gpu = policy.device.type == "cuda"
        measurable = self._on_gpu and policy.ranks.size == 1  # FSDP expects a backward pass to follow
        self._per_token = _measured_bytes(policy) if measurable else _estimated_bytes(policy)
        self._ceiling = math.inf

    def tokens(self) -> int:
        if self._on_gpu:
            room = _GPU_SHARE * free_memory(self._policy.device)
        else:  # not free memory, so that a resumed run cuts its batches the same way
            weights = sum(weight.numel() * weight.itemsize for weight in self._policy.model.parameters())
            room = (total_memory(self._policy.device) - weights) / 2 / self._policy.ranks.size
        return max(1, int(min(self._ceiling, room / self._per_token)))

    def default_limit(self) -> int:
        return min(_TARGET_TOKENS[self._policy.device.type], self.tokens())

    def overflow(self, piece: MicroBatch) -> float:
        """The share of the piece's activations that don't fit, and must be computed twice instead."""
        copies = piece.prefixes * _key_value_bytes(self._policy)
        fitting = self.tokens() / (piece.tokens + copies / self._per_token)
        return 0.0 if fitting >= 1 else min(1.0, 1 - fitting + _RECOMPUTING_SHARE)

    def note_failure(self, piece: MicroBatch) -> None:
        """The piece ran out of memory though it was thought to fit, so later ones are smaller."""
        self._ceiling = min(self._ceiling, 0.75 * piece.tokens)


def _measured_bytes(policy: Policy) -> float:
    """What one more token keeps for the backward pass."""

    @torch.enable_grad()
    def kept(length: int) -> int:
        before = torch.cuda.memory_allocated(policy.device)
        segment = Segment(tokens=(0,) * (length + 1), sampled=[length], logprobs=[], versions=[])
        graph = policy.logprobs([segment], 1.0)
        held = torch.cuda.memory_allocated(policy.device) - before
        del graph
        return held

    kept(1)  # libraries allocate their workspaces
    length = min(2 * _PROBE_TOKENS, policy.context_limit or sys.maxsize) // 2
    return max(1, kept(2 * length) - kept(length)) / length


def _estimated_bytes(policy: Policy) -> float:
    config = policy.model.config.get_text_config()
    width = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * width
    kept = 8 * width + 2 * inner if policy.is_fused else 14 * width + 4 * inner
    return float(config.num_hidden_layers * kept * policy.model.dtype.itemsize)


def _key_value_bytes(policy: Policy) -> float:
    """Roughly. On the slowest path of attention, each branch keeps this much for every token above it."""
    config = policy.model.config.get_text_config()
    if policy.uses_flash or (policy.is_fused and not getattr(config, "sliding_window", None)):
        return 0.0
    return float(config.num_hidden_layers * 2 * config.hidden_size * policy.model.dtype.itemsize)
