"""Plays and scores an entry's episodes, each at its own pace."""

import itertools
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import replace

from rnowflow.errors import EpisodeFailed, Refused, Unavailable
from rnowflow.losses.failures import with_failure_totals
from rnowflow.project.dataset import Dataset
from rnowflow.project.images import with_images
from rnowflow.project.load import Project
from rnowflow.rollouts.conversation import Conversation
from rnowflow.rollouts.dialogue import Dialogue, Generator, Rejected, split_prefill
from rnowflow.rollouts.failures import BAD_PROMPT
from rnowflow.rollouts.scorer import RewardResult, Scorer
from rnowflow.rollouts.turns import Turns
from rnowflow.sandboxing.boxes import SandboxManager
from rnowflow.sandboxing.pool import Lease
from rnowflow.sdk import text_of
from rnowflow.tools.toolbox import Caller, Tool, Toolbox
from rnowflow.types import Entry, Episode, Failure, Group, Message
from rnowflow.utils.clock import Backoff, Clock, EpisodeTimeout
from rnowflow.utils.seeds import derive_seed
from rnowflow.utils.tasks import gather

_PREFLIGHT_ROWS = 256
_Opening = tuple[list[Message], Mapping[str, Tool], Dialogue]


class Rollouts:
    """Turns an entry into a group of episodes. An episode that meets an outage is played again."""

    def __init__(
        self,
        project: Project,
        generator: Generator,
        toolbox: Toolbox,
        boxes: SandboxManager | None,
        scorer: Scorer,
    ) -> None:
        self._folder, self._seed = project.folder, project.settings.config.seed
        self._config = config = project.settings.config.rollout
        self._generator, self._toolbox, self._boxes, self._scorer = generator, toolbox, boxes, scorer
        self._token_limit = min((generator.turn_tokens or generator.context) * config.max_turns, generator.context)

    async def check_prompts(self, data: Dataset) -> None:
        """A prompt that can't be used is left out when its turn comes, but if none can be, refuse now."""
        faults = []
        for entry in itertools.islice(data, _PREFLIGHT_ROWS):
            try:
                await self._open(entry)
            except (ValueError, Unavailable) as fault:
                faults.append(fault)
            else:
                return
        fix = "shorten or correct the prompts, or raise rollout.max_context_window"
        raise Refused(
            f"{faults[0]}; none of the first {len(faults)} rows can be used", fix, data.file, data[0].line
        )

    async def group(self, entry: Entry, size: int, step: int | str, temperature: float) -> Group:
        try:
            opening = await self._backoff().retry(lambda: self._open(entry))
        except (ValueError, Unavailable) as fault:
            ended = BAD_PROMPT if isinstance(fault, ValueError) else "unavailable"
            unplayed = Episode(segments=[], messages=entry.messages, ended=ended, token_limit=self._token_limit)
            return Group(entry, [replace(unplayed, error=str(fault))] * size)

        async def episode(sample: int) -> Episode:
            seed, backoff = derive_seed(self._seed, step, entry.index, sample), self._backoff()
            while True:
                attempt = await self._attempt(entry, *opening, seed, temperature, backoff)
                if attempt.ended != "unavailable" or not await backoff.pause(str(attempt.error)):
                    return replace(attempt, retries=backoff.retries)

        return Group(entry, with_failure_totals(await gather(map(episode, range(size)))))

    async def score_reply(self, entry: Entry, reply: str) -> RewardResult:
        """What a reply would earn that the model never gave."""
        prompt, prefill = split_prefill(await with_images(entry.messages, self._folder))
        begun = text_of(prefill["content"]) if prefill else ""
        messages = [*prompt, {"role": "assistant", "content": begun + reply}]

        async def score() -> RewardResult:
            async with self._lease(entry) as sandbox:
                return await self._scorer.score(entry, messages, self._seed, sandbox=sandbox)

        try:
            return await self._backoff().retry(score)
        except EpisodeFailed as fault:
            return RewardResult(failure=Failure(fault.kind, str(fault)))

    @asynccontextmanager
    async def conversation(self, entry: Entry, opening: list[Message]) -> AsyncIterator[Conversation]:
        """With the entry's tools and sandbox."""
        tools = await self._toolbox.offered(entry)
        with suppress(EpisodeFailed):  # nothing is scored, so the state that the sandbox ends in doesn't matter
            async with self._lease(entry) as sandbox:
                yield Conversation(self._config, self._generator, tools, Caller(entry, Clock(), sandbox), opening)

    def _lease(self, entry: Entry) -> AbstractAsyncContextManager[Lease | None]:
        return self._boxes.lease(entry) if self._boxes else nullcontext()

    def _backoff(self) -> Backoff:
        return Backoff(self._config.outage_timeout, self._config.retries)

    async def _open(self, entry: Entry) -> _Opening:
        tools = await self._toolbox.offered(entry)
        messages = await with_images(entry.messages, self._folder)
        return messages, tools, self._generator.open(messages, [tool.schema for tool in tools.values()])

    async def _attempt(
        self,
        entry: Entry,
        messages: list[Message],
        tools: Mapping[str, Tool],
        dialogue: Dialogue,
        seed: int,
        temperature: float,
        backoff: Backoff,
    ) -> Episode:
        prompt, prefill = split_prefill(messages)
        turns = Turns(self._config, self._generator, tools, dialogue, [*prompt])
        clock, verdict, error = Clock(self._config.rollout_timeout), RewardResult(), None
        try:
            async with self._lease(entry) as sandbox:
                ended = await turns.play(Caller(entry, clock, sandbox), seed, temperature)
                shown = [*prompt, *turns.for_rewards(len(prompt))]
                verdict = await self._scorer.score(entry, shown, seed, clock, sandbox, backoff)
        except EpisodeTimeout:
            message = f"the episode passed rollout.rollout_timeout, {self._config.rollout_timeout:g} s"
            ended, verdict = "timeout", RewardResult(failure=Failure("rollout_timeout", message))
        except EpisodeFailed as fault:
            ended, verdict = "aborted", RewardResult(failure=Failure(fault.kind, str(fault)))
        except Unavailable as outage:
            ended, error = "unavailable", str(outage)
        except Rejected as fault:
            if turns.count:  # the prompt was taken, so the fault is in what the model wrote or brought about
                ended, verdict = (
                    "aborted",
                    RewardResult(failure=Failure("the conversation was rejected", str(fault))),
                )
            else:
                ended, error = BAD_PROMPT, str(fault)
        episode = Episode(
            segments=list(turns.dialogue.segments),
            messages=turns.messages,
            ended=ended,
            token_limit=self._token_limit,
            error=error,
            prefill=prefill,
            turns=turns.count,
            tools=[tool.schema for tool in tools.values()],
            calls=turns.calls,
            tool_seconds=turns.tool_seconds,
        )
        return verdict.on(episode)
