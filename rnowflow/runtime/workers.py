"""The workers as the loop sees them, wherever they live."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol, Self

from rnowflow.interfaces import ChatFormat, Sampler, StandaloneEngine
from rnowflow.project.load import Project
from rnowflow.project.thinking import check_room_to_answer
from rnowflow.rollouts.dialogue import TokenGenerator
from rnowflow.runtime.rollouts import make_demonstrations, start_environment
from rnowflow.types import Batch, Entry, Episode, Group, Segment
from rnowflow.utils.tasks import cancel_all


class Episodes(Protocol):
    async def group(self, entry: Entry, size: int, step: int | str, temperature: float) -> Group: ...


class Annotator(Protocol):
    async def annotate(self, episodes: Sequence[Episode]) -> list[Episode]: ...


class LearnerWorker(ABC):
    """The model that is being trained, with its learner."""

    @property
    @abstractmethod
    def between_steps(self) -> bool:
        """Whether the weights are those of a whole step, and so may be saved."""

    @abstractmethod
    async def annotate(self, episodes: Sequence[Episode]) -> list[Episode]:
        """As `Learner.annotate`."""

    @abstractmethod
    async def update(self, batch: Batch, pace: float, seed: int) -> dict[str, float]:
        """As `Learner.update`."""

    @abstractmethod
    async def logprobs(self, episodes: Sequence[Sequence[Segment]]) -> list[list[float]]: ...

    @abstractmethod
    async def snapshot(self) -> Mapping[str, Any]:
        """The trained weights, in the form that this runtime's samplers take."""

    @abstractmethod
    async def save(self, folder: Path, *, with_optimizer: bool) -> None: ...

    @abstractmethod
    async def load(self, checkpoint: Path) -> None: ...

    @abstractmethod
    async def peak_memory(self) -> int: ...

    async def recover(self) -> None:
        """After `LearnerLost`: wait for a new learner, which has the weights that the run started from."""
        raise NotImplementedError


@dataclass(kw_only=True)
class Workers(ABC):
    project: Project
    now: datetime
    context_limit: int | None
    """The model's own."""
    episodes: Episodes
    learner_worker: LearnerWorker | None
    """None where an engine of its own serves a model that is not trained."""
    sampler: Sampler | None = None
    teacher: Annotator | None = None
    replaced: list[str] = field(default_factory=list)
    """The names of the workers that have died, in order."""
    _adopting: "list[asyncio.Task[None]]" = field(default_factory=list)

    @property
    def learner(self) -> LearnerWorker:
        assert self.learner_worker is not None
        return self.learner_worker

    async def publish(self, version: int) -> None:
        """Have the samplers adopt the present weights, once their requests in flight have ended."""
        if sampler := self.sampler:
            weights, earlier = await self.learner.snapshot(), self.published()

            async def adopt() -> None:
                await earlier
                await sampler.update(weights, version)

            self._adopting = [*(one for one in self._adopting if not one.done()), asyncio.create_task(adopt())]

    def published(self) -> "asyncio.Future[Any]":
        """Done when the samplers have what has been published up to now."""
        done = asyncio.shield(asyncio.gather(*self._adopting[-1:]))
        done.add_done_callback(lambda _: done.cancelled() or done.exception())  # it may never be awaited
        return done

    async def withdraw(self) -> None:
        """Give up on weights that are still on their way."""
        adopting, self._adopting = self._adopting, []
        await cancel_all(adopting)

    async def make_room(self) -> None:
        """In synchronous training the samplers are idle until the next weights, so they may free their memory."""
        if self.sampler and not self.project.settings.config.rollout.max_staleness:
            await self.sampler.sleep()

    @asynccontextmanager
    async def learners_turn(self, version: int) -> AsyncIterator[None]:
        """For using the learner between steps, when the samplers may hold the memory that it works in."""
        takes_turns = self.sampler is not None and not self.project.settings.config.rollout.max_staleness
        await self.make_room()
        yield
        if takes_turns:
            await self.publish(version)
            await self.published()

    @asynccontextmanager
    async def lent_to(self, project: Project) -> AsyncIterator[Self]:
        """The same model with another project's tools, rewards and limits, which run in this process."""
        owner, context = self.project, project.context(self.context_limit)
        chat = await self._chat_for(project)
        if project.supervised:
            yield replace(
                self, project=project, episodes=make_demonstrations(project, chat, context), teacher=None
            )
            return
        check_room_to_answer(project.settings.config.rollout, chat)
        if isinstance(owner.settings.engine, StandaloneEngine):  # it was started for no longer sequences
            context = min(context, owner.settings.served_context(owner.context(self.context_limit)))
        async with AsyncExitStack() as stack:
            rollouts_of = await stack.enter_async_context(start_environment(project))
            if (sampler := self.sampler) is None:
                sampler = await stack.enter_async_context(self._passing_sampler())
                await sampler.update(await self.learner.snapshot(), 0)
            generator = TokenGenerator(project.settings.config.rollout, chat, sampler, context)
            yield replace(self, project=project, episodes=rollouts_of(generator), sampler=sampler, teacher=None)

    async def _chat_for(self, project: Project) -> ChatFormat:
        """Load this model's chat format with `project`'s options."""
        family, options = self.project.settings.model, project.chat_options(self.now)
        return await asyncio.to_thread(self.project.model.load_format, family, options)

    @abstractmethod
    def _passing_sampler(self) -> AbstractAsyncContextManager[Sampler]:
        """For the evals of a run that samples nothing itself."""
