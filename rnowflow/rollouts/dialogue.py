"""The model's side of an episode: in exact tokens from a sampler, or in messages from an endpoint."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from rnowflow.config.schema import Rollout
from rnowflow.interfaces import ChatFormat, ChatRequest, Endpoint, Reply
from rnowflow.sdk import text_of
from rnowflow.types import Completion, Message, Request, Segment, ToolSchema
from rnowflow.utils.clock import Clock, EpisodeTimeout

_CHARACTERS_PER_TOKEN = 4
_TOO_LONG = re.compile(r"context.(?:length|window|size)|too (?:long|many tokens)|max_model_len", re.IGNORECASE)


class Rejected(ValueError):
    """The chat format or the endpoint won't take these messages."""


class NoRoom(Rejected):
    """The context window has no room for another reply."""


def split_prefill(messages: Sequence[Message]) -> tuple[list[Message], Message | None]:
    """A prompt's whole turns, and its last message if that is the start of a reply for the model to continue."""
    if messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        return list(messages[:-1]), messages[-1]
    return list(messages), None


class Dialogue(ABC):
    """Immutable, so that the episodes of a group can all start from one."""

    segments: tuple[Segment, ...] = ()

    @abstractmethod
    async def reply(
        self, seed: int, temperature: float, clock: Clock, *, last: bool
    ) -> tuple[Reply, "Dialogue"]: ...

    @abstractmethod
    def after(self, history: Sequence[Message], added: Sequence[Message]) -> "Dialogue":
        """Ready for the next turn. Raises Rejected if the model can't read what is added."""


class Generator(ABC):
    context: int

    @property
    @abstractmethod
    def turn_tokens(self) -> int | None:
        """The most tokens of one turn, thinking included."""

    @abstractmethod
    def open(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> Dialogue:
        """Raises ValueError if the prompt can't be used."""

    @abstractmethod
    def shorten(self, text: str, tokens: int) -> str: ...

    @abstractmethod
    def check_image(self, url: str) -> None:
        """Raises ValueError if the model can't read it."""


class _Generates(Protocol):
    async def generate(self, request: Request) -> Completion: ...


@dataclass(frozen=True)
class TokenGenerator(Generator):
    config: Rollout
    chat: ChatFormat
    sampler: _Generates
    context: int

    @property
    def turn_tokens(self) -> int | None:
        return self.config.turn_tokens(self.chat.thinks)

    def open(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> Dialogue:
        if split_prefill(messages)[1] is None:
            return _TokenDialogue(self, tools, self.fitting(self.chat.render(messages, tools)))
        prompt, begun = self.chat.render_prefill(messages, tools)
        return _TokenDialogue(self, tools, self.fitting((*prompt, *begun)), prefilled=len(begun))

    def shorten(self, text: str, tokens: int) -> str:
        return self.chat.shorten(text, tokens)

    def check_image(self, url: str) -> None:
        self.chat.render([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])

    def fitting(self, prompt: tuple[int, ...]) -> tuple[int, ...]:
        if len(prompt) >= self.context:
            raise NoRoom(f"the prompt's {len(prompt):,} tokens fill the context window of {self.context:,}")
        return prompt


@dataclass(frozen=True)
class _TokenDialogue(Dialogue):
    generator: TokenGenerator
    tools: Sequence[ToolSchema]
    prompt: tuple[int, ...]
    segments: tuple[Segment, ...] = ()
    prefilled: int = 0
    """How many of the prompt's last tokens begin the reply."""

    async def reply(self, seed: int, temperature: float, clock: Clock, *, last: bool) -> tuple[Reply, Dialogue]:
        config, chat, room = self.generator.config, self.generator.chat, self.generator.context - len(self.prompt)
        completion = await self.generator.sampler.generate(
            Request(
                prompt=self.prompt,
                max_tokens=min(self.generator.turn_tokens or room, room),
                seed=seed,
                temperature=temperature,
                stop_ids=frozenset() if config.ignore_eos else chat.stop_ids,
                stop_texts=() if config.ignore_eos else chat.stop_texts,
                continues=not last,
                time_limit=clock.left,
            )
        )
        clock.left = 0 if completion.ended == "timeout" else clock.left - completion.seconds
        if completion.ended == "timeout" and not completion.tokens:
            raise EpisodeTimeout

        # A turn lengthens the last segment if it saw exactly that, and otherwise starts another.
        earlier, own = self.segments, Segment(tokens=(), sampled=[], logprobs=[], versions=[])
        if earlier and self.prompt[: len(earlier[-1].tokens)] == earlier[-1].tokens:
            earlier, own = earlier[:-1], earlier[-1]
        own = Segment(
            tokens=(*self.prompt, *completion.tokens),
            sampled=[*own.sampled, *range(len(self.prompt), len(self.prompt) + len(completion.tokens))],
            logprobs=own.logprobs + completion.logprobs,
            versions=own.versions + [completion.version] * len(completion.tokens),
        )
        start = len(self.prompt) - self.prefilled
        prompt, turn = own.tokens[:start], list(own.tokens[start:])
        reply = Reply(
            message=chat.parse(prompt, turn, self.tools),
            ended="stop" if completion.ended == "stop" else "length",
            context_tokens=len(own.tokens),
            thinking=chat.written_thinking(prompt, turn) if config.include_thinking else "",
        )
        return reply, replace(self, segments=(*earlier, own))

    def after(self, history: Sequence[Message], added: Sequence[Message]) -> Dialogue:
        try:
            prompt = self.generator.chat.extend(self.segments[-1].tokens, history, added, self.tools)
        except ValueError as fault:
            raise Rejected(str(fault)) from fault
        return replace(self, prompt=self.generator.fitting(prompt), prefilled=0)


@dataclass(frozen=True)
class EndpointGenerator(Generator):
    """It has no tokenizer, so what the endpoint has not yet counted is estimated from its characters."""

    config: Rollout
    endpoint: Endpoint
    context: int

    @property
    def turn_tokens(self) -> int | None:
        """An endpoint's model is known to think only if it is asked to."""
        return self.config.turn_tokens(self.config.reasoning_mode not in (None, "least", "disabled", "none"))

    def open(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> Dialogue:
        return _RemoteDialogue(self, tools, messages)

    def shorten(self, text: str, tokens: int) -> str:
        return text[: tokens * _CHARACTERS_PER_TOKEN]

    def check_image(self, url: str) -> None:
        """Only the endpoint can tell."""


@dataclass(frozen=True)
class _RemoteDialogue(Dialogue):
    generator: EndpointGenerator
    tools: Sequence[ToolSchema]
    messages: Sequence[Message]
    tokens: int = 0

    async def reply(self, seed: int, temperature: float, clock: Clock, *, last: bool) -> tuple[Reply, Dialogue]:
        config = self.generator.config
        request = ChatRequest(
            messages=self.messages,
            tools=self.tools,
            max_tokens=self.generator.turn_tokens,
            temperature=temperature,
            seed=seed,
            # No value means "least" to every endpoint, and some refuse the field.
            reasoning_mode=None if config.reasoning_mode == "least" else config.reasoning_mode,
            time_limit=clock.left,
        )
        try:
            reply = await self.generator.endpoint.respond(request)
        except TimeoutError:
            raise EpisodeTimeout from None
        except ValueError as fault:
            raise (NoRoom if _TOO_LONG.search(str(fault)) else Rejected)(str(fault)) from fault
        clock.left -= reply.seconds
        return reply, replace(self, tokens=reply.context_tokens)

    def after(self, history: Sequence[Message], added: Sequence[Message]) -> Dialogue:
        characters = sum(len(text_of(message.get("content"))) for message in added)
        if self.tokens + characters / _CHARACTERS_PER_TOKEN >= self.generator.context:
            raise NoRoom
        return replace(self, messages=[*history, *added])
