"""Scores a conversation with an entry's rewards."""

import asyncio
import logging
import math
import random
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rnowflow.config.validate import part_settings
from rnowflow.errors import EpisodeFailed, Unavailable
from rnowflow.project.load import Project
from rnowflow.registry import registry
from rnowflow.rollouts.rubric import Criterion, Rubric
from rnowflow.sandboxing.pool import Lease
from rnowflow.types import Entry, Episode, Failure, Message
from rnowflow.usercode.client import UserCodeError
from rnowflow.usercode.host import WorkerSpec
from rnowflow.usercode.pool import WorkerPool
from rnowflow.utils.clock import Backoff, Clock
from rnowflow.utils.seeds import derive_seed

log = logging.getLogger(__name__)

_JUDGES_SHARE = 0.03
_LARGEST_SCORE = 1e38
"""About the most that float32 holds."""


@dataclass(frozen=True)
class RewardResult:
    """What an entry's rewards made of one conversation. The fields mean what they do in `Episode`."""

    scores: dict[str, float] = field(default_factory=dict)
    total: float = 0.0
    deciders: tuple[str, ...] | None = None
    failure: Failure | None = None
    second_total: float | None = None
    seconds: float = 0.0

    def on(self, episode: Episode) -> Episode:
        return self.apply_to(episode)

    def apply_to(self, episode: Episode) -> Episode:
        """Return a copy of `episode` with this result filled in."""
        return replace(
            episode,
            scores=self.scores,
            reward=self.total,
            deciders=self.deciders,
            failure=self.failure,
            second_reward=self.second_total,
            reward_seconds=self.seconds,
        )


class Scorer:
    """Runs rewards in worker processes, or in the episode's sandbox."""

    def __init__(self, project: Project) -> None:
        config = project.settings.config
        self._timeout = config.rollout.reward_timeout
        self._rubric, self._defined = Rubric(project), project.rewards.defined
        self._warned: set[str] = set()
        self._rescore_share = config.doctor.rescore_share
        if self._rescore_share is None:
            self._rescore_share = _JUDGES_SHARE if _has_judge(project) else 0

        # A plugin's rewards need the trainer's packages, and the project's need their own.
        plugins = WorkerSpec(
            sys.executable, project.folder, project.secrets, "reward", plugins=_plugin_rewards(project)
        )
        self._plugin_pool = WorkerPool(plugins, config.rollout.reward_workers)
        self._project_pool = WorkerPool(project.rewards.worker or plugins, config.rollout.reward_workers)

    async def score(
        self,
        entry: Entry,
        messages: list[Message],
        seed: int,
        clock: Clock | None = None,
        sandbox: Lease | None = None,
        backoff: Backoff | None = None,
    ) -> RewardResult:
        """The weighted sum of the rewards. Preconditions run first, and one that scores 0 makes the total 0.

        With `backoff`, a reward on this machine that meets an outage is asked again. An outage that lasts, or one
        in the sandbox, raises Unavailable.
        """
        started = time.monotonic()
        verdict = await self._score(entry, messages, seed, clock or Clock(), sandbox, backoff)
        if verdict.failure is None and random.Random(seed).random() < (self._rescore_share or 0):
            with suppress(Unavailable, EpisodeFailed):
                second = await self._score(entry, messages, derive_seed(seed, "again"), Clock(), sandbox, None)
                verdict = replace(verdict, second_total=None if second.failure else second.total)
        return replace(verdict, seconds=time.monotonic() - started)

    async def close(self) -> None:
        await asyncio.gather(self._project_pool.close(), self._plugin_pool.close())

    async def _score(
        self,
        entry: Entry,
        messages: list[Message],
        seed: int,
        clock: Clock,
        sandbox: Lease | None,
        backoff: Backoff | None,
    ) -> RewardResult:
        scores: dict[str, float] = {}
        for criterion in self._rubric.criteria(entry):
            name, ask = criterion.name, partial(self._ask, criterion, entry, messages, seed, sandbox)
            if criterion.only_logged:  # nothing depends on it, so nothing that befalls it changes the verdict
                try:
                    scores[name] = await ask(Clock())
                except (UserCodeError, Unavailable, EpisodeFailed) as error:
                    self._warn_of_logged(name, error)
                continue
            try:
                if backoff and not criterion.function.sandbox:
                    scores[name] = await backoff.retry(partial(ask, clock))
                else:
                    scores[name] = await ask(clock)
            except UserCodeError as error:
                message = f"the reward {name} failed: {error}".rstrip()
                return RewardResult(scores, failure=Failure(f"reward {name}: {error.kind}", message, name))
            if criterion.function.precondition and scores[name] == 0:
                return RewardResult(scores, 0.0, self._rubric.deciders(scores))
        return RewardResult(scores, self._rubric.total(scores), self._rubric.deciders(scores))

    async def _ask(
        self,
        criterion: Criterion,
        entry: Entry,
        messages: list[Message],
        seed: int,
        sandbox: Lease | None,
        clock: Clock,
    ) -> float:
        name, timeout = criterion.name, criterion.function.timeout or self._timeout
        pool = self._project_pool if name in self._defined else self._plugin_pool
        runner = sandbox if criterion.function.sandbox else pool
        assert runner is not None
        request = {
            "do": "score",
            "name": name,
            "seed": derive_seed(seed, name),
            "seconds": min(timeout, clock.left),
        }
        arguments = {"metadata": entry.metadata, "variables": entry.variables, "messages": messages}
        score = (await runner.ask(request | arguments, timeout, clock)).get("score")
        if not (isinstance(score, float) and math.isfinite(score)):
            raise UserCodeError("its process answered with something other than a score")
        if abs(score * criterion.weight) > _LARGEST_SCORE:
            raise UserCodeError(f"its score is too large to train on: {score:g}")
        return score

    def _warn_of_logged(self, name: str, error: Exception) -> None:
        level = logging.DEBUG if name in self._warned else logging.WARNING
        self._warned.add(name)
        log.log(level, "The reward %s, which is only logged, gave no score: %s", name, error)


def _has_judge(project: Project) -> bool:
    names = {project.settings.config.reward.name, *project.train.reward_names}
    return "judge" in names or any("llm_judge(" in source.text for source in project.rewards.sources.values())


def _plugin_rewards(project: Project) -> dict[str, Any]:
    chosen = project.settings.config.reward.name
    used = {
        chosen,
        *(name for data in (project.train, project.held_out) if data for name in data.reward_names),
    }
    return {
        name: [
            offer.part.__module__,
            offer.part.__qualname__,
            part_settings(project.settings.reward) if name == chosen else {},
        ]
        for name, offer in registry().offers["reward"].items()
        if name in used and name not in project.rewards.defined
    }
