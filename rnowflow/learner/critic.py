"""The critic: a value head on a second adapter, which shares the policy's base weights."""

from collections.abc import Sequence
from statistics import fmean, pvariance

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from rnowflow.interfaces import Algorithm
from rnowflow.learner.optimizer import Optimizer
from rnowflow.learner.passes import Passes, lengths_of, segments_of
from rnowflow.modeling import Policy
from rnowflow.types import Batch, Segment


class Critic:
    """It starts from the policy's adapter as it is now, and predicts 0."""

    def __init__(
        self,
        policy: Policy,
        learning_rate: float,
        max_grad_norm: float,
        micro_batch_tokens: int | None,
        recompute: bool,
    ) -> None:
        self._body = policy.frozen_copy()
        adapter = [weight.requires_grad_() for weight in self._body.adapter_weights().values()]
        width = policy.model.get_output_embeddings().weight.shape[1]
        self._weight, self._bias = (
            torch.zeros(size, device=policy.device, requires_grad=True) for size in (width, 1)
        )
        self.optimizer = Optimizer(
            [*adapter, self._weight, self._bias], learning_rate, max_grad_norm, policy.ranks
        )
        self.passes = Passes(self._body, micro_batch_tokens, recompute=recompute)

    def values(self, segments: Sequence[Segment]) -> Tensor:
        """Before each sampled token. The states are normalised, since their scale differs between models."""
        return layer_norm(self._body.states(segments).float(), self._weight.shape) @ self._weight + self._bias

    def accumulate(self, algorithm: Algorithm, examples: Batch) -> float:
        """Add the gradient of the examples' weighted loss, and return that loss."""
        rows = zip(examples, self.values(segments_of(examples)).split(lengths_of(examples)), strict=True)
        summed = [
            example.weight
            * algorithm.value_loss(
                values, values.new_tensor(example.values), values.new_tensor(example.returns)
            ).sum()
            for example, values in rows
        ]
        self.optimizer.accumulate(loss := torch.stack(summed).sum())
        return loss.item()


def critic_metrics(batch: Batch) -> dict[str, float]:
    """How well it predicted this batch, before learning from it."""
    values = [value for example in batch for value in example.values or ()]
    returns = [value for example in batch for value in example.returns or ()]
    metrics = {"critic/mean": fmean(values)}
    if (spread := pvariance(returns)) > 1e-12:
        errors = [wanted - value for wanted, value in zip(returns, values, strict=True)]
        metrics["critic/explained_variance"] = 1 - pvariance(errors) / spread
    return metrics
