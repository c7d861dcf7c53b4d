"""What runs inside the actors: the local runtime's own workers, behind calls that take and give plain data."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from rnowflow.interfaces import ChatFormat, Sampler, Sharing
from rnowflow.project.load import Project
from rnowflow.project.thinking import check_room_to_answer
from rnowflow.rollouts.dialogue import Generator, TokenGenerator
from rnowflow.rollouts.groups import Rollouts
from rnowflow.rollouts.scorer import RewardResult
from rnowflow.runtime.ray.calls import Lost, SamplerLost, answer
from rnowflow.runtime.rollouts import start_environment
from rnowflow.types import Batch, Completion, Entry, Episode, Group, Request, Segment

if TYPE_CHECKING:
    from rnowflow.learner.teacher import Teacher
    from rnowflow.runtime.learner_worker import LocalLearnerWorker
    from rnowflow.runtime.loading import ModelLoader

_GATHERING_SECONDS = 0.02
_listeners: list[socket.socket] = []


def import_libraries() -> None:
    """While the workers that must load their models first are doing so."""
    import_module("rnowflow.runtime.loading")


def open_meeting_point() -> tuple[str, int]:
    from rnowflow.modeling.ranks import Ranks

    _listeners.append(Ranks.listen(ray.util.get_node_ip_address()))
    host, port, *_ = _listeners[-1].getsockname()
    return host, port


async def _compute(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    from rnowflow.modeling import compute

    return await compute(function, *arguments, **options)


def _loader(project: Project, now: datetime, **options: Any) -> "ModelLoader":
    from rnowflow.runtime.loading import ModelLoader

    return ModelLoader(project, now, **options)


async def _share_memory(sharing: Sharing) -> None:
    from rnowflow.modeling.device import release_memory

    if sharing != "alone":
        await _compute(release_memory)


@dataclass
class LearnerHost:
    """One call at a time, in the order sent, which keeps the ranks in step."""

    learner_worker: "LocalLearnerWorker"
    sharing: Sharing

    def __post_init__(self) -> None:
        self._in_order = asyncio.Lock()
        self._packed: dict[str, Any] | None = None

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        project: Project,
        now: datetime,
        sharing: Sharing,
        rank: int,
        size: int,
        meeting: Path | tuple[str, int],
    ) -> AsyncIterator["LearnerHost"]:
        from rnowflow.modeling.ranks import ALONE, Ranks

        gpus, listener = project.settings.config.runtime.device == "cuda", next(iter(_listeners), None)
        ranks = await _compute(Ranks.join, rank, size, meeting, listener, gpus=gpus) if size > 1 else ALONE
        learner_worker = await _compute(_loader(project, now, ranks=ranks).learner_worker)
        await _share_memory(sharing)
        yield cls(learner_worker, sharing)

    async def context_limit(self) -> int | None:
        return self.learner_worker.policy.context_limit

    async def annotate(self, episodes: Sequence[Episode]) -> list[Episode] | None:
        return await self._alone(self.learner_worker.annotate(episodes))  # type: ignore[no-any-return]

    async def update(self, batch: Batch, pace: float, seed: int) -> dict[str, float] | None:
        return await self._alone(self.learner_worker.update(batch, pace, seed))  # type: ignore[no-any-return]

    async def logprobs(self, episodes: Sequence[Sequence[Segment]]) -> list[list[float]] | None:
        return await self._alone(self.learner_worker.logprobs(episodes))  # type: ignore[no-any-return]

    async def snapshot(self) -> dict[str, Any] | None:
        """Of `take_snapshot`. They are two calls so that the caller can wait without fetching the weights."""
        packed, self._packed = self._packed, None
        return packed

    async def take_snapshot(self) -> None:
        from rnowflow.runtime.ray.weights import pack

        weights = await self._alone(self.learner_worker.snapshot())
        self._packed = weights and await _compute(pack, weights)

    async def save(self, folder: Path, with_optimizer: bool) -> None:
        await self._alone(self.learner_worker.save(folder, with_optimizer=with_optimizer))

    async def load(self, checkpoint: Path) -> None:
        await self._alone(self.learner_worker.load(checkpoint))

    async def peak_memory(self) -> int:
        return await self.learner_worker.peak_memory()

    async def _alone(self, work: Any) -> Any:
        """All ranks get the same result, so only the leader sends it."""
        async with self._in_order:
            result = await work
            await _share_memory(self.sharing)
        return result if self.learner_worker.policy.ranks.leads else None


class SamplerHost:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._in_flight = 0
        self._gathered: asyncio.Future[None] | None = None

    @classmethod
    @asynccontextmanager
    async def open(cls, project: Project, now: datetime, sharing: Sharing) -> AsyncIterator["SamplerHost"]:
        sampler = await _compute(_loader(project, now).sampler, sharing)
        try:
            yield cls(sampler)
        finally:
            await sampler.close()

    async def generate(self, request: Request) -> Completion:
        if not self._in_flight:  # a step's requests trickle in, and are best prefilled together
            self._gathered = asyncio.ensure_future(self._until_quiet())
        self._in_flight += 1
        try:
            assert self._gathered is not None
            await asyncio.shield(self._gathered)
            return await self._sampler.generate(request)
        finally:
            self._in_flight -= 1

    async def update(self, weights: Mapping[str, Any], version: int) -> None:
        from rnowflow.runtime.ray.weights import unpack

        await self._sampler.update(unpack(weights), version)

    async def sleep(self) -> None:
        await self._sampler.sleep()

    async def _until_quiet(self) -> None:
        seen = 0
        while seen < self._in_flight:
            seen = self._in_flight
            await asyncio.sleep(_GATHERING_SECONDS)


@dataclass
class TeacherHost:
    teacher: "Teacher"
    sharing: Sharing

    @classmethod
    @asynccontextmanager
    async def open(cls, project: Project, now: datetime, sharing: Sharing) -> AsyncIterator["TeacherHost"]:
        teacher = await _compute(_loader(project, now).teacher, sharing)
        await _share_memory(sharing)
        try:
            yield cls(teacher, sharing)
        finally:
            await teacher.close()

    async def annotate(self, episodes: Sequence[Episode]) -> list[list[float] | None]:
        annotated = await self.teacher.annotate(episodes)
        await _share_memory(self.sharing)
        return [episode.teacher_logprobs for episode in annotated]


@dataclass
class RolloutHost:
    project: Project
    chat: ChatFormat
    rollouts_of: Callable[[Generator], Rollouts]
    context: int = 0

    @classmethod
    @asynccontextmanager
    async def open(cls, project: Project, now: datetime) -> AsyncIterator["RolloutHost"]:
        from rnowflow.project.travel import with_own_python

        project = await asyncio.to_thread(with_own_python, project)
        async with start_environment(project) as rollouts_of:
            chat = await asyncio.to_thread(project.load_format, now)
            check_room_to_answer(project.settings.config.rollout, chat)
            yield cls(project, chat, rollouts_of)

    async def check_prompts(self, context: int) -> None:
        self.context = context
        await self._with(None).check_prompts(self.project.train)

    async def group(self, sampler: Any, entry: Entry, size: int, step: int | str, temperature: float) -> Group:
        """All of a group goes to one sampler, which then computes its prompt once."""
        return await self._with(sampler).group(entry, size, step, temperature)

    async def score_reply(self, entry: Entry, reply: str) -> RewardResult:
        return await self._with(None).score_reply(entry, reply)

    def _with(self, sampler: Any) -> Rollouts:
        config = self.project.settings.config.rollout
        return self.rollouts_of(TokenGenerator(config, self.chat, _SamplerActor(sampler), self.context))


@dataclass(frozen=True)
class _SamplerActor:
    handle: Any

    async def generate(self, request: Request) -> Completion:
        try:
            completion: Completion = await answer(self.handle.call.remote("generate", request))
        except Lost as lost:
            raise SamplerLost(str(lost)) from None
        return completion
