"""Scores stored conversations again with a project's present rewards. No model is loaded."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from typing import Protocol

from rnowflow.errors import EpisodeFailed, Unavailable
from rnowflow.project.images import with_images
from rnowflow.project.load import Project
from rnowflow.rollouts.dialogue import split_prefill
from rnowflow.rollouts.scorer import RewardResult, Scorer
from rnowflow.rollouts.turns import for_rewards
from rnowflow.sandboxing.boxes import start_sandboxes
from rnowflow.types import Entry, Episode, Failure, Message
from rnowflow.utils.clock import Backoff


class Rescore(Protocol):
    """Takes the `messages` of one of the entry's episodes, and returns an episode without tokens."""

    async def __call__(self, entry: Entry, messages: Sequence[Message], seed: int = 0) -> Episode: ...


def can_rescore(project: Project, entry: Entry, messages: Sequence[Message]) -> bool:
    """False if the rewards would need what isn't stored: a sandbox's files, a tool's image, or exact thinking."""
    turns = messages[len(split_prefill(entry.messages)[0]) :]
    results = [message["content"] for message in turns if message["role"] == "tool"]
    if results and project.rewards.sandboxed.intersection(entry.rewards):
        return False
    if project.settings.config.rollout.include_thinking and any("reasoning_content" in turn for turn in turns):
        return False
    return all(isinstance(content, str) for content in results)


@asynccontextmanager
async def start_rescoring(project: Project) -> AsyncIterator[Rescore]:
    config = project.settings.config.rollout
    async with start_sandboxes(project) if project.rewards.sandboxed else nullcontext() as boxes:
        scorer = Scorer(project)

        async def rescore(entry: Entry, messages: Sequence[Message], seed: int = 0) -> Episode:
            prompt, _ = split_prefill(await with_images(entry.messages, project.folder))
            shown = [*prompt, *map(for_rewards, messages[len(prompt) :])]

            async def score() -> RewardResult:
                async with boxes.lease(entry) if boxes else nullcontext() as sandbox:
                    return await scorer.score(entry, shown, seed, sandbox=sandbox)

            episode = Episode(segments=[], messages=list(messages), ended="stop", token_limit=0)
            try:
                return (await Backoff(config.outage_timeout, config.retries).retry(score)).on(episode)
            except EpisodeFailed as fault:
                return replace(episode, ended="aborted", failure=Failure(fault.kind, str(fault)))
            except Unavailable as outage:
                return replace(episode, ended="unavailable", error=str(outage))

        try:
            yield rescore
        finally:
            await scorer.close()
