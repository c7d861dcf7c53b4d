"""The two ways in which a frozen teacher scores tokens: with a local policy, or through an inference engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

from rnowflow.interfaces import Sampler
from rnowflow.learner.passes import MicroBatchRunner
from rnowflow.modeling import Policy
from rnowflow.types import Segment
from rnowflow.utils.tasks import gather


class TokenScorer(ABC):
    """A frozen model that gives the log-probabilities of tokens which another model sampled."""

    context: float
    """The length of the longest sequence that it can score."""
    vocabulary_size: int

    @abstractmethod
    async def score(self, episodes: Sequence[Sequence[Segment]]) -> list[list[float]]:
        """Return the log-probability of each sampled token, for each episode."""

    async def close(self) -> None:  # noqa: B027
        """Release any processes or connections. The default has none."""


class PolicyScorer(TokenScorer):
    """A scorer that runs forward passes of a `Policy` in this process."""

    def __init__(self, policy: Policy, temperature: float, micro_batch_tokens: int | None) -> None:
        self.context, self.vocabulary_size = policy.context_limit or math.inf, policy.vocabulary_size
        self._runner = MicroBatchRunner(policy, micro_batch_tokens)
        self._logprobs = partial(policy.logprobs, temperature=temperature)

    async def score(self, episodes: Sequence[Sequence[Segment]]) -> list[list[float]]:
        return await self._runner.measure(episodes, self._logprobs)


class EngineScorer(TokenScorer):
    """A scorer that asks a standalone engine's sampler, such as vLLM's."""

    def __init__(self, sampler: Sampler, context: int, vocabulary_size: int) -> None:
        self._sampler, self.vocabulary_size = sampler, vocabulary_size
        self.context = context - 1  # an engine always generates at least one token

    async def score(self, episodes: Sequence[Sequence[Segment]]) -> list[list[float]]:
        async def score_episode(segments: Sequence[Segment]) -> list[float]:
            return [logprob for row in await gather(map(self._sampler.score, segments)) for logprob in row]

        return await gather(map(score_episode, episodes))

    async def close(self) -> None:
        await self._sampler.close()
