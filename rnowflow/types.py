"""The plain data that flows through a step: Entry, Episode, Group, Batch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

if TYPE_CHECKING:
    from torch import Tensor

Message = dict[str, Any]
ToolSchema = dict[str, Any]
"""OpenAI's: `{"type": "function", "function": {"name", "description", "parameters"}}`."""


class Patch(int):
    """One position of an image, in a stream of token ids.

    Its value is negative and derives from the image's content, so that two prompts share a prefix only if they
    show the same image. `image` is the model family's own record of it.
    """

    image: Any
    index: int
    advance: int
    """How far the position of the next token is from this one's. For text that is always 1."""

    def __new__(cls, value: int, image: Any = None, index: int = 0, advance: int = 1) -> Self:
        patch = super().__new__(cls, value)
        patch.image, patch.index, patch.advance = image, index, advance
        return patch


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One row of a data file. `index` counts rows from 0, `line` is where the row starts."""

    index: int
    line: int
    messages: list[Message]
    rewards: list[str]
    metadata: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, Any] = field(default_factory=dict)
    tools: list[str] | None = None
    """The names of the tools that it may use. None means all."""
    tool_schemas: list[ToolSchema] = field(default_factory=list)
    """In an SFT row, `tools` may hold these instead of names."""
    text: str | None = None
    """All that a midtrain row holds."""
    docker: str | None = None
    docker_env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Request:
    """Asks a sampler for one completion. What is sampled depends on `seed`, not on the batch around it."""

    prompt: tuple[int, ...]
    max_tokens: int
    seed: int
    temperature: float = 1.0
    stop_ids: frozenset[int] = frozenset()
    stop_texts: tuple[str, ...] = ()
    continues: bool = False
    """A later request will extend this one, so its cache is worth keeping."""
    time_limit: float = math.inf
    """Seconds from its first token. Waiting for a place in the batch doesn't count."""


@dataclass(frozen=True, kw_only=True)
class Completion:
    """Sampled ids, the stop token included, and their log-probabilities at the request's temperature."""

    tokens: list[int]
    logprobs: list[float]
    ended: Literal["stop", "length", "timeout"]
    version: int
    seconds: float = 0.0
    """How much of the request's time limit it used."""


@dataclass(frozen=True, kw_only=True)
class Segment:
    """One token stream exactly as the sampler saw it. `sampled` holds the positions the policy wrote.

    In supervised training they are the positions to learn, and there are no `logprobs` or `versions`.
    """

    tokens: tuple[int, ...]
    sampled: list[int]
    logprobs: list[float]
    versions: list[int]


@dataclass(frozen=True, kw_only=True)
class Call:
    """How a tool call went. An invalid one never ran: it was malformed, or its tool or arguments were wrong."""

    name: str
    outcome: Literal["ok", "failed", "invalid"]
    error: str | None = None


@dataclass(frozen=True)
class Failure:
    """Something that went wrong in an episode and that the episode itself could have caused."""

    kind: str
    """A few words that are the same for every failure like this one, such as "reward correct: ValueError"."""
    message: str
    """The whole account, with the traceback if there is one."""
    reward: str | None = None
    """The name of the reward that failed, if one did."""

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, kw_only=True)
class Episode:
    """One attempt at an entry. It was scored, or it has a `failure`, or it has an `error`.

    `ended` is stop, length (a reply was cut off), context (no room for another turn) or max_turns. With a failure
    it may also be timeout or aborted. With an error it is unavailable, bad_prompt or stale.
    """

    segments: list[Segment]
    messages: list[Message]
    ended: str
    token_limit: int
    """The run's limit on sampled tokens, the same for all of its episodes."""
    scores: dict[str, float] = field(default_factory=dict)
    """What each reward returned, before its weight. A failed episode has only those that ran before it failed."""
    reward: float = 0.0
    """The weighted sum of the scores. For a failed episode it is the lowest of 0 and its group's other totals."""
    deciders: tuple[str, ...] | None = None
    """The names of the scores that decide whether it passes. None means all of them."""
    failure: Failure | None = None
    """A failed episode counts: it doesn't pass, and it is trained on."""
    error: str | None = None
    """Why it is left out of scores and of training, for a cause that the model had no part in."""
    prefill: Message | None = None
    """The entry's last message, if that is the assistant's. In `messages` the continued turn replaces it."""
    turns: int = 0
    tools: list[ToolSchema] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    retries: int = 0
    """How often it was started again because infrastructure failed."""
    second_reward: float | None = None
    """What it earned when it was scored again, to see whether the rewards are repeatable."""
    tool_seconds: float = 0.0
    reward_seconds: float = 0.0
    reference_logprobs: list[float] | None = None
    teacher_logprobs: list[float] | None = None
    values: list[float] | None = None
    """These three hold a number for each sampled token, if the algorithm `needs` them."""

    @property
    def logprobs(self) -> list[float]:
        """The sampler's, over all segments."""
        return [logprob for segment in self.segments for logprob in segment.logprobs]

    @property
    def truncated(self) -> bool:
        return self.ended in ("length", "context")

    @property
    def scored(self) -> bool:
        return self.error is None and self.failure is None

    @property
    def passed(self) -> bool:
        return self.passes()

    def passes(self, threshold: float = 1.0) -> bool:
        """Whether it was scored, and every reward that decides a pass gave at least `threshold`."""
        deciding = [self.scores[name] for name in (self.scores if self.deciders is None else self.deciders)]
        return self.scored and bool(deciding) and min(deciding) >= threshold

    @property
    def length(self) -> int:
        """How many tokens were sampled."""
        return sum(len(segment.sampled) for segment in self.segments)


@dataclass(frozen=True)
class Group:
    """The attempts at one entry. Those that an algorithm is shown all have a total; some may have failed."""

    entry: Entry
    episodes: list[Episode]

    @property
    def rewards(self) -> list[float]:
        return [episode.reward for episode in self.episodes if episode.error is None]


@dataclass(frozen=True)
class Example:
    """An episode as the learner sees it: it adds `weight` times its summed token losses to the loss."""

    segments: list[Segment]
    advantages: list[float]
    weight: float
    reference_logprobs: list[float] | None = None
    old_logprobs: list[float] | None = None
    """None in a step's only update, where the old policy is the present one."""
    values: list[float] | None = None
    returns: list[float] | None = None


Batch = list[Example]


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """One episode's sampled tokens as vectors of equal length. No other token appears, so there is no mask."""

    logprobs: Tensor
    old_logprobs: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    reference_logprobs: Tensor | None = None
    entropy: Tensor | None = None


MAX_IMAGES = 16
"""The most images that one tool result may hold."""


@dataclass(frozen=True)
class ToolResult:
    """What a tool call returns to the model."""

    text: str
    images: tuple[str, ...] = ()
    """Data URLs."""
    failed: bool = False
    """The tool raised, crashed or ran out of time, and `text` says so."""
