"""Turns a batch into optimizer steps. It knows no algorithm by name."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from rnowflow.interfaces import Algorithm
from rnowflow.learner.batch import minibatches
from rnowflow.learner.critic import Critic, critic_metrics
from rnowflow.learner.microbatches import MicroBatch
from rnowflow.learner.optimizer import Optimizer
from rnowflow.learner.passes import Passes, lengths_of, segments_of
from rnowflow.losses.objectives import kl_estimate
from rnowflow.modeling import Policy, compute
from rnowflow.types import Batch, Episode, LossInputs
from rnowflow.utils.tasks import finishing

if TYPE_CHECKING:
    from rnowflow.config.schema import Config

_OPTIMIZER_FILE = "optimizer.pt"
_CRITIC_FILE = "critic.pt"
_USUAL_CLIP = 0.2


@dataclass
class _Tally:
    losses: list[float] = field(default_factory=list)
    critic_losses: list[float] = field(default_factory=list)
    kl: float = 0.0
    max_gap: float | None = None
    gaps: float = 0.0
    max_log_ratio: float = 0.0
    clipped: float = 0.0
    tokens: int = 0

    @classmethod
    def of_all(cls, tallies: Sequence["_Tally"]) -> Self:
        return cls(
            losses=[loss for one in tallies for loss in one.losses],
            critic_losses=[loss for one in tallies for loss in one.critic_losses],
            max_gap=max((one.max_gap for one in tallies if one.max_gap is not None), default=None),
            max_log_ratio=max(one.max_log_ratio for one in tallies),
            **{name: sum(getattr(one, name) for one in tallies) for name in ("kl", "gaps", "clipped", "tokens")},
        )


class Learner:
    def __init__(
        self,
        policy: Policy,
        algorithm: Algorithm,
        *,
        learning_rate: float,
        critic_learning_rate: float | None = None,
        temperature: float = 1.0,
        max_grad_norm: float = 1.0,
        micro_batch_tokens: int | None = None,
        recompute: bool = False,
    ) -> None:
        """The policy as it is now becomes the reference."""
        self.policy = policy
        self.between_steps = True
        """False from a step's first update to its last. Weights of that time must not be saved."""
        self._algorithm, self._temperature = algorithm, temperature
        self._passes = Passes(policy, micro_batch_tokens, recompute=recompute)
        self._optimizer = Optimizer(policy.adapter_weights().values(), learning_rate, max_grad_norm, policy.ranks)
        self._reference = policy.frozen_copy() if "reference" in algorithm.needs else None
        self._critic = None
        if "critic" in algorithm.needs:
            rate = critic_learning_rate or learning_rate
            self._critic = Critic(policy, rate, max_grad_norm, micro_batch_tokens, recompute)

    @classmethod
    def for_config(cls, policy: Policy, algorithm: Algorithm, config: "Config", *, supervised: bool) -> Self:
        return cls(
            policy,
            algorithm,
            learning_rate=config.trainer.learning_rate,
            critic_learning_rate=config.trainer.critic_learning_rate,
            temperature=1.0 if supervised else config.rollout.temperature,
            max_grad_norm=config.trainer.max_grad_norm,
            micro_batch_tokens=config.trainer.micro_batch_tokens,
            recompute=config.trainer.activation_checkpointing == "always",
        )

    async def annotate(self, episodes: Sequence[Episode]) -> list[Episode]:
        """With the reference's log-probabilities and the critic's values, where the algorithm needs them."""
        segments, annotated = [episode.segments for episode in episodes], list(episodes)
        if self._reference:
            rows = await self._passes.measure(
                segments, partial(self._reference.logprobs, temperature=self._temperature)
            )
            await compute(self._reference.settle)
            annotated = [replace(one, reference_logprobs=row) for one, row in zip(annotated, rows, strict=True)]
        if self._critic:
            rows = await self._critic.passes.measure(segments, self._critic.values)
            annotated = [replace(one, values=row) for one, row in zip(annotated, rows, strict=True)]
        return annotated

    async def update(self, batch: Batch, pace: float = 1.0) -> dict[str, float]:
        """One step at `pace` times the learning rate.

        A cancellation either leaves the weights as they were, or waits for the step and comes after it.
        """
        metrics = await finishing(self._update(batch, pace), unless=lambda: self.between_steps)
        self.between_steps = True
        return metrics

    async def _update(self, batch: Batch, pace: float) -> dict[str, float]:
        epochs, count = self._algorithm.passes
        if epochs * count > 1:
            batch = await self._with_old_logprobs(batch)
        updates, tallies, norms = minibatches(batch, count) * epochs, [_Tally()], list[float]()
        for minibatch in updates:
            await self._update_once(minibatch, pace, tallies, norms)

        trained = sum(lengths_of(self._useful(batch)))
        if not trained:  # one episode is still compared with the sampler
            tallies.append(await self._run(self._passes, batch[:1], torch.no_grad()(self._accumulate)))
        tally = _Tally.of_all(await compute(self.policy.ranks.collect, _Tally.of_all(tallies)))
        metrics = {
            "loss": math.fsum(tally.losses) / len(updates) if trained else 0.0,
            "grad_norm": fmean(norms or [0.0]),
            "learning_rate": pace * self._optimizer.learning_rate,
            "tokens/trained": trained,
        }
        if tally.max_gap is not None:
            metrics |= {"logprob/max_gap": tally.max_gap, "logprob/mean_gap": tally.gaps / tally.tokens}
        if self._reference and tally.tokens:
            metrics["kl"] = tally.kl / tally.tokens
        if len(updates) > 1:
            metrics |= {
                "ratio/max_log": tally.max_log_ratio,
                "ratio/clipped": tally.clipped / max(1, tally.tokens),
            }
        if self._critic and batch:
            metrics |= {"critic/loss": math.fsum(tally.critic_losses) / len(updates)} | critic_metrics(batch)
        return metrics

    def save(self, folder: Path) -> None:
        self._optimizer.save(folder / _OPTIMIZER_FILE)
        if self._critic:
            self._critic.optimizer.save(folder / _CRITIC_FILE, with_weights=True)

    def load(self, folder: Path) -> None:
        self._optimizer.load(folder / _OPTIMIZER_FILE)
        if self._critic:
            self._critic.optimizer.load(folder / _CRITIC_FILE)

    def _useful(self, batch: Batch) -> Batch:
        return [example for example in batch if self._algorithm.contributes(example.advantages)]

    async def _with_old_logprobs(self, batch: Batch) -> Batch:
        useful, read = self._useful(batch), partial(self.policy.logprobs, temperature=self._temperature)
        rows = await self._passes.measure((example.segments for example in useful), read)
        old = {id(example): row for example, row in zip(useful, rows, strict=True)}
        return [replace(example, old_logprobs=old.get(id(example))) for example in batch]

    async def _update_once(self, minibatch: Batch, pace: float, tallies: list[_Tally], norms: list[float]) -> None:
        useful = self._useful(minibatch)
        tallies.append(await self._run(self._passes, useful, self._accumulate, self._optimizer))
        if critic := self._critic:
            share = 1 / sum(lengths_of(minibatch))
            evenly = [replace(example, weight=share) for example in minibatch]
            tallies.append(await self._run(critic.passes, evenly, self._accumulate_critic, critic.optimizer))
            self.between_steps = False
            await compute(critic.optimizer.step, pace)
        if useful:
            self.between_steps = False
            norms.append(await compute(self._optimizer.step, pace))

    async def _run(
        self,
        passes: Passes,
        examples: Batch,
        work: Callable[[_Tally, Batch], None],
        optimizer: Optimizer | None = None,
    ) -> _Tally:
        """Accumulate the examples' gradient from zero, as often as it takes for all ranks to get through."""

        def on_piece(piece: MicroBatch) -> None:
            work(_Tally() if piece.filler else tally, piece.examples)

        while True:
            tally = _Tally()
            if optimizer:
                optimizer.zero_grad()
            if await passes.attempt(examples, on_piece):
                return tally

    def _accumulate_critic(self, tally: _Tally, examples: Batch) -> None:
        assert self._critic is not None
        tally.critic_losses.append(self._critic.accumulate(self._algorithm, examples))

    def _accumulate(self, tally: _Tally, examples: Batch) -> None:
        segments, entropy = segments_of(examples), None
        sampled = self._column(segment.logprobs or None for segment in segments)
        advantages = self._column(example.advantages for example in examples)
        reference = self._column(example.reference_logprobs for example in examples)
        old = self._column(example.old_logprobs for example in examples)
        if "entropy" in self._algorithm.needs:
            logprobs, entropy = self.policy.logprobs_and_entropy(segments, self._temperature)
        else:
            logprobs = self.policy.logprobs(segments, self._temperature)
        old = logprobs.detach() if old is None else old

        columns = {
            "logprobs": logprobs,
            "old_logprobs": old,
            "sampler_logprobs": old if sampled is None else sampled,
            "advantages": advantages,
            "reference_logprobs": reference,
            "entropy": entropy,
        }
        rows = {name: column.split(lengths_of(examples)) for name, column in columns.items() if column is not None}
        inputs = (LossInputs(**{name: row[at] for name, row in rows.items()}) for at in range(len(examples)))
        losses = [
            example.weight * self._algorithm.loss(one).sum() for example, one in zip(examples, inputs, strict=True)
        ]
        loss = torch.stack(losses).sum()

        # What may run out of memory comes before the gradient is added, and what changes the tally after.
        log_ratios, zero = logprobs.detach() - old, old.new_zeros(1)
        gaps = zero if sampled is None else _sizes(old - sampled)
        kl = zero if reference is None else kl_estimate(old, reference)
        clipped = log_ratios.expm1().abs().gt(_USUAL_CLIP)
        figures = loss.detach(), _sizes(log_ratios).max(), clipped.sum(), kl.sum(), gaps.max(), gaps.sum()
        on_device = torch.stack([figure.double() for figure in figures])
        if loss.requires_grad:
            self._optimizer.accumulate(loss)
        value, max_log_ratio, clipped_count, kl_sum, max_gap, gap_sum = on_device.tolist()
        tally.losses.append(value)
        tally.tokens += len(logprobs)
        tally.max_log_ratio = max(tally.max_log_ratio, max_log_ratio)
        tally.clipped += clipped_count
        tally.kl += kl_sum
        if sampled is not None:
            tally.max_gap = max(tally.max_gap or 0.0, max_gap)
            tally.gaps += gap_sum

    def _column(self, rows: Iterable[list[float] | None]) -> Tensor | None:
        values = [value for row in rows for value in row or ()]
        return torch.tensor(values, dtype=torch.float32, device=self.policy.device) if values else None


def _sizes(differences: Tensor) -> Tensor:
    return differences.abs().nan_to_num(math.inf)
