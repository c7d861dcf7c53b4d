"""A teacher's log-probability for each token that a student sampled."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from rnowflow.interfaces import ChatFormat
from rnowflow.learner.alignment import boundaries, transfer
from rnowflow.learner.readers import Reader
from rnowflow.types import Episode, Message, Segment, ToolSchema

log = logging.getLogger(__name__)

SILENT_LOGPROB = -20.0
"""For an id that spells nothing. No teacher writes one, and left free it would be the student's best move."""


@dataclass(frozen=True)
class _Turn:
    """A student's turn, and the same text in the teacher's tokens after the teacher's own prompt."""

    logprobs: list[float]
    ends: dict[int, int]
    stopped: bool
    teacher_ends: dict[int, int]
    written: int
    segments: list[Segment]
    """The `written` tokens of the text, if any, and then one segment for each way that the teacher could stop."""


class Teacher:
    """It reads the student's own ids if they mean the same to it, and otherwise their text."""

    def __init__(
        self, reader: Reader, chat: ChatFormat, student_vocabulary: int, student_chat: ChatFormat
    ) -> None:
        self._reader, self._chat, self._student_chat = reader, chat, student_chat
        self._context, self._width = reader.context, min(reader.vocabulary_size, student_vocabulary)
        self.shares_vocabulary = all(
            chat.decode([id_]) == student_chat.decode([id_]) for id_ in range(self._width)
        )
        self._stops = sorted(chat.stop_ids | {chat.encode(text)[0] for text in chat.stop_texts})
        self._warned = False
        self._ends_alike = _ends_alike(chat, student_chat)
        if not self.shares_vocabulary:
            log.info(
                "The teacher has another tokenizer, so the two are compared where their tokens meet in the text."
            )

    async def annotate(self, episodes: Sequence[Episode]) -> list[Episode]:
        turns = [None if self._reads_ids(episode) else list(self._retold(episode)) for episode in episodes]
        asked = [
            episode.segments if own is None else [segment for turn in own for segment in turn.segments]
            for episode, own in zip(episodes, turns, strict=True)
        ]
        rows = iter(await self._reader.read(list(filter(None, asked))))
        annotated = []
        for episode, own, segments in zip(episodes, turns, asked, strict=True):
            row = next(rows) if segments else []
            if own is not None:
                moved = self._moved(own, row)
                sampled = (token for turn in _turns(episode) for token, _ in turn)
                row = [SILENT_LOGPROB if self._is_silent(token) else next(moved) for token in sampled]
            annotated.append(replace(episode, teacher_logprobs=row))
        return annotated

    async def close(self) -> None:
        await self._reader.close()

    def _reads_ids(self, episode: Episode) -> bool:
        """Not those of images, which each model cuts into patches in its own way."""
        return (
            self.shares_vocabulary
            and self._ends_alike
            and all(
                min(one.tokens) >= 0 and max(one.tokens) < self._width and len(one.tokens) <= self._context
                for one in episode.segments
            )
        )

    def _retold(self, episode: Episode) -> Iterator[_Turn]:
        replies = [at for at, message in enumerate(episode.messages) if message["role"] == "assistant"]
        for at, turn in zip(replies[-episode.turns :], _turns(episode), strict=True):
            spoken = [(token, logprob) for token, logprob in turn if not self._is_silent(token)]
            tokens, logprobs = [token for token, _ in spoken], [logprob for _, logprob in spoken]
            prefill = episode.prefill if at == replies[-episode.turns] else None
            yield self._retell(episode.messages[:at], prefill, episode.tools, tokens, logprobs)

    def _prompt(
        self, history: Sequence[Message], prefill: Message | None, tools: Sequence[ToolSchema]
    ) -> tuple[int, ...]:
        if prefill is None:
            return self._chat.render(history, tools)
        prompt, begun = self._chat.render_prefill([*history, prefill], tools)
        return (*prompt, *begun)

    def _is_silent(self, token: int) -> bool:
        # Twice, since SentencePiece drops a space at the start.
        return token not in self._student_chat.stop_ids and not self._student_chat.decode([token, token])

    def _retell(
        self,
        history: Sequence[Message],
        prefill: Message | None,
        tools: Sequence[ToolSchema],
        tokens: Sequence[int],
        logprobs: list[float],
    ) -> _Turn:
        stopped = bool(tokens) and tokens[-1] in self._student_chat.stop_ids
        text = self._student_chat.decode(spoken := tokens[: len(tokens) - stopped])
        try:
            prompt = self._prompt(history, prefill, tools)
        except ValueError as fault:
            self._warn(str(fault))
            return _Turn(logprobs, {}, False, {}, 0, [])
        written = self._chat.encode(text)
        if len(prompt) + len(written) >= self._context:
            self._warn(f"its context window holds {self._context:,} tokens")
            written, stopped = written[: max(0, int(self._context) - len(prompt))], False
        said = (*prompt, *written)
        segments = [_asking(said, len(prompt))] if written else []
        segments += [_asking((*said, stop), len(said)) for stop in self._stops if stopped]
        ends = boundaries(spoken, self._student_chat.decode, text)
        return _Turn(logprobs, ends, stopped, boundaries(written, self._chat.decode, text), len(written), segments)

    def _moved(self, turns: Sequence[_Turn], row: list[float]) -> Iterator[float]:
        """A token that can't be compared keeps the student's own log-probability, and so teaches nothing."""
        scores = iter(row)
        for turn in turns:
            moved = transfer(
                turn.logprobs, turn.ends, [next(scores) for _ in range(turn.written)], turn.teacher_ends
            )
            yield from moved
            yield from turn.logprobs[len(moved) : len(turn.logprobs) - turn.stopped]
            if turn.stopped:
                stops = [next(scores) for _ in self._stops]
                yield max(stops) + math.log(math.fsum(math.exp(stop - max(stops)) for stop in stops))

    def _warn(self, reason: str) -> None:
        if not self._warned:
            log.warning("Some tokens get no signal from the teacher: %s.", reason)
        self._warned = True


def _ends_alike(teacher: ChatFormat, student: ChatFormat) -> bool:
    """A student that never learned the teacher's end-of-turn token ends its turns with another.

    Scored as that id, every ending would be punished, so its replies are read as text, where any ending counts.
    """
    exchange = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}]
    try:
        teachers, students = (chat.render_turn(exchange)[1][-1] for chat in (teacher, student))
    except ValueError:
        return True
    return teachers == students or teachers not in student.stop_ids


def _turns(episode: Episode) -> Iterator[list[tuple[int, float]]]:
    """Each turn's sampled ids, with their log-probabilities. A turn is a run of neighbouring positions."""
    for segment in episode.segments:
        numbered = enumerate(zip(segment.sampled, segment.logprobs, strict=True))
        for _, run in groupby(numbered, key=lambda one: one[1][0] - one[0]):
            yield [(segment.tokens[at], logprob) for _, (at, logprob) in run]


def _asking(tokens: tuple[int, ...], start: int) -> Segment:
    return Segment(tokens=tokens, sampled=list(range(start, len(tokens))), logprobs=[], versions=[])
