"""Plays and scores the episodes of a row. They run concurrently, and none waits for another."""

import itertools
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rnowflow.config.schema import Rollout
from rnowflow.errors import EpisodeFailed, Refused, Unavailable
from rnowflow.losses.failures import with_failure_totals
from rnowflow.project.dataset import Dataset
from rnowflow.project.images import with_images
from rnowflow.rollouts.conversation import Conversation
from rnowflow.rollouts.dialogue import Dialogue, Generator, MessagesRejected, split_prefill
from rnowflow.rollouts.failures import BAD_PROMPT
from rnowflow.rollouts.scorer import RewardResult, Scorer, without_reasoning
from rnowflow.rollouts.tool_loop import ToolLoop
from rnowflow.sandboxing.manager import SandboxManager, lease_sandbox
from rnowflow.sdk import text_of
from rnowflow.tools.toolbox import CallContext, Tool, Toolbox
from rnowflow.types import Entry, Episode, Failure, Group, Message
from rnowflow.utils.clock import Backoff, Clock, EpisodeTimeout
from rnowflow.utils.seeds import derive_seed
from rnowflow.utils.tasks import gather

_PREFLIGHT_ROWS = 256


@dataclass(frozen=True)
class _Prompt:
    """The starting point that all episodes of a group share. It is rendered once."""

    entry: Entry
    messages: list[Message]
    """The row's messages, with their images loaded."""
    tools: Mapping[str, Tool]
    dialogue: Dialogue


class Rollouts:
    """Turns a row into a group of scored episodes.

    An episode that meets an outage is played again. One that fails for a reason that the model could have caused
    is kept, with its `failure`. `folder` is where the rows' image paths start from.
    """

    def __init__(
        self,
        generator: Generator,
        *,
        config: Rollout,
        toolbox: Toolbox,
        sandboxes: SandboxManager | None,
        scorer: Scorer,
        seed: int,
        folder: Path,
    ) -> None:
        self._generator, self._toolbox, self._sandboxes, self._scorer = generator, toolbox, sandboxes, scorer
        self._config, self._seed, self._folder = config, seed, folder
        self._token_limit = min((generator.turn_tokens or generator.context) * config.max_turns, generator.context)

    async def check_prompts(self, data: Dataset) -> None:
        """Raise Refused if none of the first rows is usable. A single bad row is skipped when it is drawn."""
        errors = []
        for entry in itertools.islice(data, _PREFLIGHT_ROWS):
            try:
                await self._prepare(entry)
            except (ValueError, Unavailable) as error:
                errors.append(error)
            else:
                return
        cause = f"{errors[0]}; none of the first {len(errors)} rows can be used"
        fix = "shorten or correct the prompts, or raise rollout.max_context_window"
        raise Refused(cause, fix, data.file, data[0].line)

    async def group(self, entry: Entry, size: int, step: int | str, temperature: float) -> Group:
        """Play and score `size` episodes. Each one's seed derives from the step, the row and its own index."""
        try:
            prompt = await self._backoff().retry(lambda: self._prepare(entry))
        except (ValueError, Unavailable) as error:
            ended = BAD_PROMPT if isinstance(error, ValueError) else "unavailable"
            unplayed = Episode(segments=[], messages=entry.messages, ended=ended, token_limit=self._token_limit)
            return Group(entry, [replace(unplayed, error=str(error))] * size)

        seeds = (derive_seed(self._seed, step, entry.index, sample) for sample in range(size))
        episodes = await gather(self._play_with_retries(prompt, seed, temperature) for seed in seeds)
        return Group(entry, with_failure_totals(episodes))

    async def score_reply(self, entry: Entry, reply: str) -> RewardResult:
        """Score `reply` as if the model had given it."""
        prompt, prefill = split_prefill(await with_images(entry.messages, self._folder))
        prefix = text_of(prefill["content"]) if prefill else ""
        messages = [*prompt, {"role": "assistant", "content": prefix + reply}]

        async def score() -> RewardResult:
            async with lease_sandbox(self._sandboxes, entry) as sandbox:
                return await self._scorer.score(entry, messages, self._seed, sandbox=sandbox)

        try:
            return await self._backoff().retry(score)
        except EpisodeFailed as error:
            return _failed(error.kind, str(error))

    @asynccontextmanager
    async def conversation(self, entry: Entry, opening: list[Message]) -> AsyncIterator[Conversation]:
        """Start an interactive conversation from the messages `opening`, with the row's tools and sandbox."""
        tools = await self._toolbox.tools_for(entry)
        with suppress(EpisodeFailed):  # nothing is scored, so the sandbox's final state doesn't matter
            async with lease_sandbox(self._sandboxes, entry) as sandbox:
                context = CallContext(entry, Clock(), sandbox)
                yield Conversation(self._config, self._generator, tools, context, opening)

    def _backoff(self) -> Backoff:
        return Backoff(self._config.outage_timeout, self._config.retries)

    async def _prepare(self, entry: Entry) -> _Prompt:
        tools = await self._toolbox.tools_for(entry)
        messages = await with_images(entry.messages, self._folder)
        dialogue = self._generator.open(messages, [tool.schema for tool in tools.values()])
        return _Prompt(entry, messages, tools, dialogue)

    async def _play_with_retries(self, prompt: _Prompt, seed: int, temperature: float) -> Episode:
        backoff = self._backoff()
        while True:
            episode = await self._play(prompt, seed, temperature, backoff)
            if episode.ended != "unavailable" or not await backoff.pause(str(episode.error)):
                return replace(episode, retries=backoff.retries)

    async def _play(self, prompt: _Prompt, seed: int, temperature: float, backoff: Backoff) -> Episode:
        """Play one episode and score it. Timeouts, failures and outages are recorded in it instead of raised."""
        entry, (history, prefill) = prompt.entry, split_prefill(prompt.messages)
        loop = ToolLoop(self._config, self._generator, prompt.tools, prompt.dialogue, [*history])
        clock, result, error = Clock(self._config.rollout_timeout), RewardResult(), None
        try:
            async with lease_sandbox(self._sandboxes, entry) as sandbox:
                ended = await loop.play(CallContext(entry, clock, sandbox), seed, temperature)
                messages = [*history, *map(without_reasoning, loop.messages[len(history) :])]
                result = await self._scorer.score(entry, messages, seed, clock, sandbox, backoff, loop.thinking)
        except EpisodeTimeout:
            message = f"the episode took longer than rollout.rollout_timeout, {self._config.rollout_timeout:g} s"
            ended, result = "timeout", _failed("rollout_timeout", message)
        except EpisodeFailed as failure:
            ended, result = "aborted", _failed(failure.kind, str(failure))
        except Unavailable as outage:
            ended, error = "unavailable", str(outage)
        except MessagesRejected as rejection:
            if loop.turns:  # the prompt was accepted, so the cause is something that the model wrote or triggered
                ended, result = "aborted", _failed("the conversation was rejected", str(rejection))
            else:
                ended, error = BAD_PROMPT, str(rejection)
        episode = Episode(
            segments=list(loop.dialogue.segments),
            messages=loop.messages,
            ended=ended,
            token_limit=self._token_limit,
            error=error,
            prefill=prefill,
            turns=loop.turns,
            tools=[tool.schema for tool in prompt.tools.values()],
            calls=loop.calls,
            tool_seconds=loop.tool_seconds,
        )
        return result.apply_to(episode)


def _failed(kind: str, message: str) -> RewardResult:
    return RewardResult(failure=Failure(kind, message))
