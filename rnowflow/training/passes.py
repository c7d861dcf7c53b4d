"""Runs a model over examples, in micro-batches that fit in memory."""

import gc
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress

import torch
from torch import Tensor

from rnowflow import progress
from rnowflow.errors import Failed
from rnowflow.modeling import Policy, compute, turn_to_compute
from rnowflow.training import microbatches
from rnowflow.training.microbatches import Capacity, MicroBatch
from rnowflow.types import Batch, Example, Segment

log = logging.getLogger(__name__)


def segments_of(examples: Batch) -> list[Segment]:
    return [segment for example in examples for segment in example.segments]


def lengths_of(examples: Batch) -> list[int]:
    return [sum(len(segment.sampled) for segment in example.segments) for example in examples]


class Passes:
    def __init__(self, policy: Policy, micro_batch_tokens: int | None = None, *, recompute: bool = False) -> None:
        """Activations are recomputed where they don't fit, and with `recompute` always."""
        self._policy, self._micro_batch_tokens, self._recompute = policy, micro_batch_tokens, recompute
        self._capacity = Capacity(policy)

    def split(self, batch: Batch) -> list[MicroBatch]:
        """This rank's pieces. Every rank gets as many, since a sharded model's pass needs them all."""
        ranks, shared = self._policy.ranks, self._policy.shares_prefixes
        limit = self._micro_batch_tokens or self._capacity.default_limit()
        stretch = self._micro_batch_tokens is None
        own = microbatches.deal(batch, ranks.size, shared=shared)[ranks.rank]
        if stretch and self._policy.uses_lanes:
            halves = microbatches.split(own, limit // 2, shared=shared, stretch=True)
            pieces = microbatches.paired(halves, min(2 * limit, self._capacity.tokens()))
        else:
            pieces = microbatches.split(own, limit, shared=shared, stretch=stretch)
        return microbatches.evened(pieces, max(ranks.collect(len(pieces))), batch, shared=shared)

    async def measure(
        self, episodes: Iterable[Sequence[Segment]], read: Callable[[list[Segment]], Tensor]
    ) -> list[list[float]]:
        """For each episode, what `read` gives for each of its sampled tokens. No gradient is taken."""
        batch = [Example(list(segments), [], 0.0) for segments in episodes]
        places = {id(example.segments): at for at, example in enumerate(batch)}
        rows: dict[int, list[float]] = {}

        @torch.no_grad()
        def work(examples: Batch) -> None:
            found = read(segments_of(examples)).cpu().split(lengths_of(examples))
            rows.update({places[id(one.segments)]: row.tolist() for one, row in zip(examples, found, strict=True)})

        for piece in await compute(self.split, batch):
            await self.run(piece, work)
        found = {at: row for some in await compute(self._policy.ranks.collect, rows) for at, row in some.items()}
        return [found[at] for at in range(len(batch))]

    async def run(self, piece: MicroBatch, work: Callable[[Batch], None]) -> None:
        async with turn_to_compute():
            await compute(self._run, piece, work)
        progress.note()

    def _run(self, piece: MicroBatch, work: Callable[[Batch], None]) -> None:
        """If memory runs out, halve the piece. One that is large from its prefix first recomputes every layer."""
        overflow, alone = 1.0 if self._recompute else self._capacity.overflow(piece), len(piece.examples) == 1
        for recomputed in sorted({overflow, 1.0}) if overflow or alone else [0.0]:
            recomputing = self._policy.recomputing_activations(recomputed) if recomputed else nullcontext()
            with suppress(torch.OutOfMemoryError), recomputing:
                return work(piece.examples)
            if self._policy.ranks.size > 1:  # the others are in mid-pass, so none can start again
                raise Failed(
                    f"a learner ran out of memory on a micro-batch of {piece.tokens:,} tokens\n  fix: set "
                    "trainer.micro_batch_tokens below that, or trainer.activation_checkpointing=always"
                )
            gc.collect()
            log.debug("A micro-batch of %d tokens ran out of memory.", piece.tokens)
            if not recomputed:
                self._capacity.note_failure(piece)
        if alone:
            raise Failed(
                f"an episode of {piece.tokens:,} tokens doesn't fit in the memory of {self._policy.device}, even "
                "with its activations recomputed\n  fix: lower rollout.max_context_window, rollout.max_tokens or "
                "rollout.cache_gib, or use a smaller model"
            )
        for half in microbatches.halve(piece, shared=self._policy.shares_prefixes):
            self._run(half, work)
        return None
