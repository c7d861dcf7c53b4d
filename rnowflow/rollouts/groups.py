"""Plays and scores an entry's episodes, each at its own pace."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import replace

from rnowflow.clock import Clock, OutOfTime
from rnowflow.errors import EpisodeFailed, Refused, Unavailable
from rnowflow.project.dataset import Dataset
from rnowflow.project.images import with_images
from rnowflow.project.load import Project
from rnowflow.rollouts.conversation import Conversation
from rnowflow.rollouts.dialogue import Dialogue, Rejected, Speaker
from rnowflow.rollouts.failures import with_failure_totals
from rnowflow.rollouts.turns import Turns
from rnowflow.sandboxing.boxes import Boxes
from rnowflow.sandboxing.pool import Lease
from rnowflow.seeds import derive_seed
from rnowflow.tasks import gather
from rnowflow.tools.toolbox import Caller, Tool, Toolbox
from rnowflow.types import Entry, Episode, Failure, Group, Message
from rnowflow.usercode.scorer import Scorer, Verdict

log = logging.getLogger(__name__)

BAD_PROMPT = "bad_prompt"
RETRY_PAUSE = 0.5

_PREFLIGHT_ROWS = 256
_Opening = tuple[list[Message], Mapping[str, Tool], Dialogue]


class Rollouts:
    def __init__(
        self, project: Project, speaker: Speaker, toolbox: Toolbox, boxes: Boxes | None, scorer: Scorer
    ) -> None:
        self._folder, self._seed = project.folder, project.settings.config.seed
        self._config = config = project.settings.config.rollout
        self._speaker, self._toolbox, self._boxes, self._scorer = speaker, toolbox, boxes, scorer
        self._token_limit = min((config.max_tokens or speaker.context) * config.max_turns, speaker.context)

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
            opening = await self._open_patiently(entry)
        except (ValueError, Unavailable) as fault:
            ended = BAD_PROMPT if isinstance(fault, ValueError) else "unavailable"
            unplayed = Episode(segments=[], messages=entry.messages, ended=ended, token_limit=self._token_limit)
            return Group(entry, [replace(unplayed, error=str(fault))] * size)

        async def episode(sample: int) -> Episode:
            seed = derive_seed(self._seed, step, entry.index, sample)
            for retries in itertools.count():
                attempt = await self._attempt(entry, *opening, seed, temperature)
                if attempt.ended != "unavailable" or retries == self._config.retries:
                    break
                log.debug("An episode of line %d is tried again: %s", entry.line, attempt.error)
                await asyncio.sleep(RETRY_PAUSE * 2**retries)
            return replace(attempt, retries=retries)

        return Group(entry, with_failure_totals(await gather(map(episode, range(size)))))

    async def score_reply(self, entry: Entry, reply: str) -> Verdict:
        """What a reply would earn that the model never gave."""
        prompt = await with_images(entry.messages, self._folder)
        async with self._lease(entry) as sandbox:
            messages = [*prompt, {"role": "assistant", "content": reply}]
            return await self._scorer.score(entry, messages, self._seed, None, sandbox)

    @asynccontextmanager
    async def conversation(self, entry: Entry, opening: list[Message]) -> AsyncIterator[Conversation]:
        """With the entry's tools and sandbox."""
        tools = await self._toolbox.offered(entry)
        async with self._lease(entry) as sandbox:
            yield Conversation(self._config, self._speaker, tools, Caller(entry, Clock(), sandbox), opening)

    def _lease(self, entry: Entry) -> AbstractAsyncContextManager[Lease | None]:
        return self._boxes.lease(entry) if self._boxes else nullcontext()

    async def _open_patiently(self, entry: Entry) -> _Opening:
        for retries in range(self._config.retries):
            with suppress(Unavailable):
                return await self._open(entry)
            await asyncio.sleep(RETRY_PAUSE * 2**retries)
        return await self._open(entry)

    async def _open(self, entry: Entry) -> _Opening:
        tools = await self._toolbox.offered(entry)
        messages = await with_images(entry.messages, self._folder)
        return messages, tools, self._speaker.open(messages, [tool.schema for tool in tools.values()])

    async def _attempt(
        self,
        entry: Entry,
        prompt: list[Message],
        tools: Mapping[str, Tool],
        dialogue: Dialogue,
        seed: int,
        temperature: float,
    ) -> Episode:
        turns = Turns(self._config, self._speaker, tools, dialogue, [*prompt])
        clock, error = Clock(self._config.rollout_timeout), None
        try:
            async with self._lease(entry) as sandbox:
                ended = await turns.play(Caller(entry, clock, sandbox), seed, temperature)
                shown = [*prompt, *map(self._for_rewards, turns.messages[len(prompt) :])]
                verdict = await self._scorer.score(entry, shown, seed, clock, sandbox)
        except OutOfTime:
            message = f"the episode passed rollout.rollout_timeout, {self._config.rollout_timeout:g} s"
            ended, verdict = "timeout", Verdict(failure=Failure("rollout_timeout", message))
        except EpisodeFailed as fault:
            ended, verdict = "aborted", Verdict(failure=Failure(fault.kind, str(fault)))
        except Unavailable as fault:
            ended, verdict, error = "unavailable", Verdict(), str(fault)
        except Rejected as fault:
            ended, verdict, error = BAD_PROMPT, Verdict(), str(fault)
        return Episode(
            segments=list(turns.dialogue.segments),
            messages=turns.messages,
            ended=ended,
            token_limit=self._token_limit,
            scores=verdict.scores,
            reward=verdict.total,
            deciders=verdict.deciders,
            failure=verdict.failure,
            error=error,
            turns=turns.count,
            tools=[tool.schema for tool in tools.values()],
            calls=turns.calls,
            second_reward=verdict.second_total,
            tool_seconds=turns.tool_seconds,
            reward_seconds=verdict.seconds,
        )

    def _for_rewards(self, message: Message) -> Message:
        shown = dict(message)
        thinking = shown.pop("reasoning_content", None)
        if thinking is not None and self._config.include_thinking:
            shown["content"] = f"<think>{thinking}</think>\n\n{shown['content']}"
        return shown
