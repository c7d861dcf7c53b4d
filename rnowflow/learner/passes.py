"""Runs a model over examples, in micro-batches that fit in memory."""

import gc
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from rnowflow.errors import Failed
from rnowflow.learner import microbatches
from rnowflow.learner.capacity import Capacity
from rnowflow.learner.microbatches import MicroBatch
from rnowflow.modeling import Policy, compute, turn_to_compute
from rnowflow.types import Batch, Example, Segment
from rnowflow.utils import progress

log = logging.getLogger(__name__)

Work = Callable[[MicroBatch], None]


def segments_of(examples: Batch) -> list[Segment]:
    return [segment for example in examples for segment in example.segments]


def lengths_of(examples: Batch) -> list[int]:
    return [sum(len(segment.sampled) for segment in example.segments) for example in examples]


class _Overrun(NamedTuple):
    """A micro-batch that ran out of memory."""

    tokens: int
    episodes: int
    recomputed: float


class Passes:
    """Splits a batch into micro-batches and runs them, making them smaller whenever memory runs out."""

    def __init__(self, policy: Policy, micro_batch_tokens: int | None = None, *, recompute: bool = False) -> None:
        """Activations are recomputed where they don't fit, and with `recompute` always."""
        self._policy, self._micro_batch_tokens, self._recompute = policy, micro_batch_tokens, recompute
        self._capacity = Capacity(policy)
        self._recomputes_all_from = float("inf")
        """The tokens of the smallest lone episode that ran out of memory on a sharded model."""

    def split(self, batch: Batch) -> list[MicroBatch]:
        """This rank's micro-batches. Every rank gets as many, since a sharded model's pass needs them all."""
        ranks, shared, capacity = self._policy.ranks, self._policy.shares_prefixes, self._capacity
        examples = microbatches.deal(batch, ranks.size, shared=shared)[ranks.rank]
        if self._micro_batch_tokens:
            limit = int(min(self._micro_batch_tokens, capacity.ceiling))
            pieces = microbatches.split(examples, limit, shared=shared)
        elif self._policy.uses_lanes:
            halves = microbatches.split(examples, capacity.limit(), shared=shared, target=capacity.target() // 2)
            pieces = microbatches.paired(halves, min(2 * capacity.target(), capacity.tokens()))
        else:
            pieces = microbatches.split(examples, capacity.limit(), shared=shared, target=capacity.target())
        return microbatches.evened(pieces, max(ranks.collect(len(pieces))), batch, shared=shared)

    async def attempt(self, batch: Batch, work: Work) -> bool:
        """Do the work on each micro-batch, and return whether all were done.

        If a rank of a sharded model runs out of memory, every rank returns False. The caller then discards what
        has been accumulated and calls again, and the micro-batches will be smaller.
        """
        run = self._run_together if self._policy.is_sharded else self._run_alone
        for piece in await compute(self.split, batch):
            async with turn_to_compute():
                if not await compute(run, piece, work):
                    return False
            progress.note()
        return True

    async def measure(
        self, episodes: Iterable[Sequence[Segment]], read: Callable[[list[Segment]], Tensor]
    ) -> list[list[float]]:
        """For each episode, what `read` gives for each of its sampled tokens. No gradient is taken."""
        batch = [Example(list(segments), [], 0.0) for segments in episodes]
        places = {id(example.segments): at for at, example in enumerate(batch)}
        rows: dict[int, list[float]] = {}

        @torch.no_grad()
        def work(piece: MicroBatch) -> None:
            found = read(segments_of(piece.examples)).cpu().split(lengths_of(piece.examples))
            for example, row in zip(piece.examples, found, strict=True):
                rows[places[id(example.segments)]] = row.tolist()

        while not await self.attempt(batch, work):
            rows.clear()
        found = {at: row for part in await compute(self._policy.ranks.collect, rows) for at, row in part.items()}
        return [found[at] for at in range(len(batch))]

    def _run_alone(self, piece: MicroBatch, work: Work) -> bool:
        """No other rank waits on this pass, so a micro-batch that runs out of memory is halved on the spot.

        One that is large from its prefix first recomputes every layer.
        """
        overflow, lone = self._share_to_recompute(piece), len(piece.examples) == 1
        for recomputed in sorted({overflow, 1.0}) if overflow or lone else [0.0]:
            with suppress(torch.OutOfMemoryError), self._recomputing(recomputed):
                work(piece)
                return True
            gc.collect()
            log.debug("A micro-batch of %d tokens ran out of memory.", piece.tokens)
            if not recomputed:
                self._capacity.ceiling = min(self._capacity.ceiling, 0.75 * piece.tokens)
        if lone:
            raise self._too_long(piece.tokens)
        halves = microbatches.halve(piece, shared=self._policy.shares_prefixes)
        return all(self._run_alone(half, work) for half in halves)

    def _run_together(self, piece: MicroBatch, work: Work) -> bool:
        from rnowflow.modeling import lockstep  # importing FSDP is slow

        recomputed, overrun = self._share_to_recompute(piece), None
        try:
            with lockstep.together(), self._recomputing(recomputed):
                work(piece)
            return True
        except torch.OutOfMemoryError:
            overrun = _Overrun(piece.tokens, len(piece.examples), recomputed)
        except lockstep.PeerOutOfMemory:
            pass
        gc.collect()
        for failure in filter(None, self._policy.ranks.collect(overrun)):
            self._shrink(failure)
        return False

    def _shrink(self, overrun: _Overrun) -> None:
        """Every rank draws the same lesson from a failure on any of them."""
        if overrun.episodes > 1:
            self._capacity.ceiling = min(self._capacity.ceiling, max(1, overrun.tokens // 2))
            remedy = f"micro-batches of at most {self._capacity.ceiling:,.0f} tokens"
        elif overrun.recomputed < 1:
            self._recomputes_all_from = min(self._recomputes_all_from, 0.75 * overrun.tokens)
            remedy = "the activations of long episodes recomputed"
        else:
            raise self._too_long(overrun.tokens)
        log.info("A learner ran out of memory on %s tokens, so all start again with %s.", overrun.tokens, remedy)

    def _share_to_recompute(self, piece: MicroBatch) -> float:
        always = self._recompute or piece.tokens >= self._recomputes_all_from
        return 1.0 if always else self._capacity.overflow(piece)

    def _recomputing(self, share: float) -> AbstractContextManager[None]:
        return self._policy.recomputing_activations(share) if share else nullcontext()

    def _too_long(self, tokens: int) -> Failed:
        return Failed(
            f"an episode of {tokens:,} tokens doesn't fit in the memory of {self._policy.device}, even "
            "with its activations recomputed\n  fix: lower rollout.max_context_window, rollout.max_tokens or "
            "rollout.cache_gib, or use a smaller model"
        )
