"""The model that is being trained, or one rank's part of it, in this process."""

import random
import resource
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from rnowflow.interfaces import ChatFormat
from rnowflow.learner.learner import Learner
from rnowflow.learner.passes import Passes
from rnowflow.modeling import Policy, compute
from rnowflow.modeling.adapter import Adapter
from rnowflow.modeling.full import FullWeights
from rnowflow.modeling.gradients import check_gradients
from rnowflow.modeling.offload import OffloadedWeights
from rnowflow.modeling.ranks import local
from rnowflow.project.load import Project
from rnowflow.runtime.workers import LearnerWorker
from rnowflow.types import Batch, Episode, Segment


class LocalLearnerWorker(LearnerWorker):
    def __init__(
        self,
        project: Project,
        policy: Policy,
        weights: Adapter | FullWeights | None,
        chat: ChatFormat,
        *,
        training: bool,
    ) -> None:
        self.policy, self.chat = policy, chat
        self._config, self._weights, self._learner = project.settings.config, weights, None
        self._source = project.model
        if training:
            check_gradients(policy)
            algorithm = project.settings.algorithm
            self._learner = Learner.for_config(policy, algorithm, self._config, supervised=project.supervised)
        allocation = project.settings.allocation
        policy.settle()
        self._offloaded = OffloadedWeights(policy.model) if allocation and allocation.offloads else None
        self._passes: Passes | None = None
        self._make_room()

    @property
    def between_steps(self) -> bool:
        return self._training.between_steps

    async def annotate(self, episodes: Sequence[Episode]) -> list[Episode]:
        await self._restore()
        return await self._training.annotate(episodes)

    async def update(self, batch: Batch, pace: float, seed: int) -> dict[str, float]:
        # The core draws nothing from the global generators, but an algorithm's loss might.
        random.seed(seed)
        torch.manual_seed(seed)
        await self._restore()
        return await self._training.update(batch, pace)

    async def logprobs(self, episodes: Sequence[Sequence[Segment]]) -> list[list[float]]:
        await self._restore()
        self._passes = self._passes or await compute(Passes, self.policy, self._config.trainer.micro_batch_tokens)
        return await self._passes.measure(episodes, partial(self.policy.logprobs, temperature=1.0))

    async def snapshot(self) -> Mapping[str, Tensor]:
        """The samplers wake up to take it, so this is when the frozen weights leave the GPU, if they do."""
        weights = await compute(self._snapshot)
        await compute(self._make_room)
        return weights

    async def save(self, folder: Path, *, with_optimizer: bool) -> None:
        """On the event loop, with no await: a cancellation would leave it writing into a folder that has gone."""
        assert self._weights is not None
        self.policy.settle()
        if self.policy.ranks.leads or isinstance(self._weights, FullWeights):
            self._weights.save(folder)
        if self.policy.ranks.leads:
            self.chat.save(folder)
            self._source.stamp(folder)
        if with_optimizer:
            self._training.save(folder)

    async def load(self, checkpoint: Path) -> None:
        """The samplers must be asleep, since loading needs offloaded weights back on the device."""
        await self._restore()
        await compute(self._load, checkpoint)

    async def peak_memory(self) -> int:
        if self.policy.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.policy.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    @property
    def _training(self) -> Learner:
        assert self._learner is not None
        return self._learner

    def _make_room(self) -> None:
        self.policy.settle()  # after a pass without gradients, FSDP still holds the whole embeddings and head
        if self._offloaded:
            self._offloaded.offload()

    async def _restore(self) -> None:
        if self._offloaded:
            await compute(self._offloaded.restore)

    def _snapshot(self) -> dict[str, Tensor]:
        ranks, weights = self.policy.ranks, self.policy.adapter_weights()
        if ranks.size > 1:
            return {name: ranks.assembled(local(weight), weight) for name, weight in weights.items()}
        if self._config.rollout.max_staleness:  # the next update may begin before the sampler has taken them
            return {name: weight.detach().clone() for name, weight in weights.items()}
        return weights

    def _load(self, checkpoint: Path) -> None:
        assert self._weights is not None
        self.policy.settle()
        self._weights.load(checkpoint)
        self._training.load(checkpoint)
