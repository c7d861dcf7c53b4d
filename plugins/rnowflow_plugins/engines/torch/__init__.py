"""`rollout=torch`: samples in the trainer's own process, on any device and any causal language model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from rnowflow.api import GIB, Budget, Engine, Footprint, ModelSize, Sampler, Workload
from rnowflow_plugins.engines.room import Room

if TYPE_CHECKING:
    from rnowflow.modeling import Policy

_LOGIT_COPIES = 5
_PREFILL_TOKENS = 4096


@dataclass(frozen=True, kw_only=True)
class TorchEngine(Room, Engine):
    def start(self, policy: Policy, decode: Callable[[Sequence[int]], str]) -> Sampler:
        from rnowflow_plugins.engines.torch.sampler import TorchSampler

        cache_bytes = None if self.cache_gib is None else int(self.cache_gib * 2**30)
        return TorchSampler(policy, decode, self.max_sequences, cache_bytes)

    def footprint(self, model: ModelSize, workload: Workload, gpu_memory: int) -> Footprint:
        plain = super().footprint(model, workload, gpu_memory)
        per_token, fixed = plain.cache_per_token, self.cache_gib and int(self.cache_gib * GIB)
        logits = self.max_sequences * model.config.vocab_size * 4 * _LOGIT_COPIES
        if not model.shares_prefixes:  # a whole group is prefilled and decoded at once, in the model's own cache
            rows = min(self.max_sequences, workload.group_size)
            working, cache = rows * plain.working + logits, rows * plain.smallest_cache
            return replace(plain, working=working, smallest_cache=cache, fixed_cache=cache)
        # New prompts are prefilled together, and their keys and values exist twice until they are in the cache.
        tokens = max(workload.prompt, min(_PREFILL_TOKENS, workload.groups * workload.prompt))
        working = model.largest_layer(tokens) + tokens * per_token + logits
        return replace(plain, working=working, fixed_cache=fixed or None, preallocates=False)

    def within(self, budget: Budget) -> Self:
        return replace(self, cache_gib=self.cache_gib or budget.cache / GIB)


def rnowflow_engines() -> dict[str, type[Engine]]:
    return {"torch": TorchEngine}
