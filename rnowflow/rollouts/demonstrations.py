"""Supervised rows as episodes, so that the loop and the learner treat them like any other."""

import itertools
from dataclasses import replace

from rnowflow.errors import Refused
from rnowflow.interfaces import ChatFormat
from rnowflow.project.dataset import Dataset
from rnowflow.project.entries import is_taught
from rnowflow.project.images import with_images
from rnowflow.project.load import Project
from rnowflow.rollouts.failures import BAD_PROMPT
from rnowflow.types import Entry, Episode, Group, Message, Segment, ToolSchema

_PREFLIGHT_ROWS = 4096


class Demonstrations:
    """Turns SFT and midtrain rows into episodes whose sampled tokens are the ones to teach."""

    def __init__(self, project: Project, chat: ChatFormat, context: int) -> None:
        self._project, self._chat, self._context = project, chat, context
        self._blank = Episode(segments=[], messages=[], ended="stop", token_limit=context)

    async def check_prompts(self, data: Dataset) -> None:
        """A row with nothing to learn is left out when its turn comes, but if all are such, refuse now."""
        errors = []
        for entry in itertools.islice(data, _PREFLIGHT_ROWS):
            if (error := (await self.group(entry)).episodes[0].error) is None:
                return
            errors.append(error)
        cause = f"{errors[0]}; none of the first {len(errors):,} rows can be used"
        raise Refused(
            cause, "shorten or correct them, or raise rollout.max_context_window", data.file, data[0].line
        )

    async def group(self, entry: Entry, size: int = 1, step: int | str = 0, temperature: float = 1.0) -> Group:
        try:
            if entry.text is not None:
                return Group(entry, self._chunks(entry.text))
            messages = await with_images(entry.messages, self._project.folder)
            tools = entry.tool_schemas or self._project.tools.schemas(entry.tools)
            return Group(entry, [self._conversation(self._chat.as_turns(messages), tools)])
        except ValueError as fault:
            return Group(entry, [replace(self._blank, ended=BAD_PROMPT, error=str(fault))])

    def _chunks(self, text: str) -> list[Episode]:
        """Each starts with the last token of the one before, so every token is predicted exactly once."""
        tokens = self._chat.render_document(text)
        chunks = (tuple(tokens[at : at + self._context]) for at in range(0, len(tokens) - 1, self._context - 1))
        return [replace(self._blank, segments=[_segment(chunk, list(range(1, len(chunk))))]) for chunk in chunks]

    def _conversation(self, messages: list[Message], tools: list[ToolSchema]) -> Episode:
        """Each assistant turn has the prompt that a served model would get, in as few segments as that allows."""
        segments: list[Segment] = []
        ended = "stop"
        for at in (at for at, message in enumerate(messages) if at and is_taught(message)):
            prompt, reply = self._chat.render_turn(messages[: at + 1], tools)
            if len(prompt) + len(reply) > self._context:
                ended, reply = "context", reply[: max(0, self._context - len(prompt))]
            if not reply:
                break
            goes_on = segments and prompt[: len(segments[-1].tokens)] == segments[-1].tokens
            earlier = segments.pop().sampled if goes_on else []
            segments.append(_segment((*prompt, *reply), [*earlier, *range(len(prompt), len(prompt) + len(reply))]))
        if not segments:
            raise ValueError(
                f"the context window of {self._context:,} tokens ends before the first assistant turn"
            )
        return replace(self._blank, segments=segments, ended=ended)


def _segment(tokens: tuple[int, ...], taught: list[int]) -> Segment:
    return Segment(tokens=tokens, sampled=taught, logprobs=[], versions=[])
