"""`rollout=torch`: samples in the trainer's own process, on any device and any causal language model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rnowflow.api import Engine, Sampler
from rnowflow_plugins.engines.room import Room

if TYPE_CHECKING:
    from rnowflow.modeling import Policy


@dataclass(frozen=True, kw_only=True)
class TorchEngine(Room, Engine):
    def start(self, policy: Policy, decode: Callable[[Sequence[int]], str]) -> Sampler:
        from rnowflow_plugins.engines.torch.sampler import TorchSampler

        cache_bytes = None if self.cache_gib is None else int(self.cache_gib * 2**30)
        return TorchSampler(policy, decode, self.max_sequences, cache_bytes)


def rnowflow_engines() -> dict[str, type[Engine]]:
    return {"torch": TorchEngine}
