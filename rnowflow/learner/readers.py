"""The two ways to have a frozen model read tokens that another wrote."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

from rnowflow.interfaces import Sampler
from rnowflow.learner.passes import Passes
from rnowflow.modeling import Policy
from rnowflow.types import Segment
from rnowflow.utils.tasks import gather


class Reader(ABC):
    context: float
    """The longest sequence that it reads."""
    vocabulary_size: int

    @abstractmethod
    async def read(self, episodes: Sequence[Sequence[Segment]]) -> list[list[float]]:
        """For each episode, the log-probability of each sampled token."""

    async def close(self) -> None:  # noqa: B027
        """Most hold nothing but memory."""


class PolicyReader(Reader):
    def __init__(self, policy: Policy, temperature: float, micro_batch_tokens: int | None) -> None:
        self.context, self.vocabulary_size = policy.context_limit or math.inf, policy.vocabulary_size
        self._passes = Passes(policy, micro_batch_tokens)
        self._logprobs = partial(policy.logprobs, temperature=temperature)

    async def read(self, episodes: Sequence[Sequence[Segment]]) -> list[list[float]]:
        return await self._passes.measure(episodes, self._logprobs)


class EngineReader(Reader):
    def __init__(self, sampler: Sampler, context: int, vocabulary_size: int) -> None:
        self._sampler, self.vocabulary_size = sampler, vocabulary_size
        self.context = context - 1  # an engine insists on writing a token

    async def read(self, episodes: Sequence[Sequence[Segment]]) -> list[list[float]]:
        async def read_one(segments: Sequence[Segment]) -> list[float]:
            return [one for row in await gather(map(self._sampler.score, segments)) for one in row]

        return await gather(map(read_one, episodes))

    async def close(self) -> None:
        await self._sampler.close()
