"""Scores a conversation with an entry's rewards."""

import asyncio
import math
import random
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from rnowflow.clock import Clock
from rnowflow.config.validate import part_settings
from rnowflow.errors import Unavailable
from rnowflow.project.load import Project
from rnowflow.registry import registry
from rnowflow.sandboxing.pool import Lease
from rnowflow.seeds import derive_seed
from rnowflow.types import Entry, Failure, Message
from rnowflow.usercode.client import FunctionInfo, UserCodeError
from rnowflow.usercode.host import WorkerSpec
from rnowflow.usercode.pool import WorkerPool

_JUDGES_SHARE = 0.03


@dataclass(frozen=True)
class Verdict:
    """What an entry's rewards made of one conversation. The fields mean what they do in `Episode`."""

    scores: dict[str, float] = field(default_factory=dict)
    total: float = 0.0
    deciders: tuple[str, ...] | None = None
    failure: Failure | None = None
    second_total: float | None = None
    seconds: float = 0.0


class Scorer:
    def __init__(self, project: Project) -> None:
        config = project.settings.config
        self._timeout = config.rollout.reward_timeout
        self._for_every_entry = [config.reward.name] if config.reward.name else []
        self._defined = project.rewards.defined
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
    ) -> Verdict:
        """The sum of the rewards. Preconditions run first, and one that scores 0 ends it with a total of 0."""
        started = time.monotonic()
        verdict = await self._score(entry, messages, seed, clock, sandbox)
        if verdict.failure is None and random.Random(seed).random() < (self._rescore_share or 0):
            with suppress(Unavailable):
                second = await self._score(entry, messages, derive_seed(seed, "again"), None, sandbox)
                verdict = replace(verdict, second_total=None if second.failure else second.total)
        return replace(verdict, seconds=time.monotonic() - started)

    async def _score(
        self, entry: Entry, messages: list[Message], seed: int, clock: Clock | None, sandbox: Lease | None
    ) -> Verdict:
        rewards = {
            name: self._defined.get(name, FunctionInfo()) for name in (*entry.rewards, *self._for_every_entry)
        }
        arguments = {"metadata": entry.metadata, "variables": entry.variables, "messages": messages}
        scores: dict[str, float] = {}
        for name, reward in sorted(rewards.items(), key=lambda item: not item[1].precondition):
            pool = self._project_pool if name in self._defined else self._plugin_pool
            runner = sandbox if reward.sandbox else pool
            assert runner is not None
            request = {"do": "score", "name": name, "seed": derive_seed(seed, name), **arguments}
            try:
                scores[name] = _score(await runner.ask(request, reward.timeout or self._timeout, clock or Clock()))
            except UserCodeError as error:
                failure = Failure(f"reward {name}: {error.kind}", f"the reward {name} failed: {error}".rstrip())
                return Verdict(scores, failure=failure)
            if reward.precondition and scores[name] == 0:
                return Verdict(scores, 0.0)
        return Verdict(scores, math.fsum(scores.values()))

    async def close(self) -> None:
        await asyncio.gather(self._project_pool.close(), self._plugin_pool.close())


def _score(reply: dict[str, Any]) -> float:
    score = reply.get("score")
    if not (isinstance(score, float) and math.isfinite(score)):
        raise UserCodeError("its process answered with something other than a score")
    return score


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
