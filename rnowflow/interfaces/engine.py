"""The parts that answer prompts: in tokens from the policy's weights, or in messages from an endpoint."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from rnowflow.errors import Refused
from rnowflow.interfaces.memory import Budget, Footprint, ModelSize, Workload
from rnowflow.interfaces.model import ChatFormat
from rnowflow.types import Completion, Message, Request, Segment, ToolSchema

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from rnowflow.modeling import Policy


class Sampler(ABC):
    """A running engine. Any number of `generate` calls may be in flight, and it batches them itself."""

    @abstractmethod
    async def generate(self, request: Request) -> Completion:
        """Raises Unavailable if the engine is down, and the episode is then tried again."""

    @abstractmethod
    async def update(self, weights: Mapping[str, torch.Tensor], version: int) -> None:
        """Finish the requests in flight, adopt these adapter weights, and drop every cached prefix.

        Requests that come meanwhile wait for the new weights.
        """

    async def sleep(self) -> None:  # noqa: B027
        """Nothing will be asked until the next `update`, so the device's memory may be given up."""

    async def score(self, segment: Segment) -> list[float]:
        """The log-probability of each sampled token at temperature 1. Only a teacher's engine needs it."""
        raise NotImplementedError(f"{type(self).__name__} can't score a teacher's tokens")

    @abstractmethod
    async def close(self) -> None: ...


class Engine(ABC):
    @abstractmethod
    def start(self, policy: Policy, decode: Callable[[Sequence[int]], str]) -> Sampler:
        """A sampler holding the policy's present weights, as version 0."""

    def footprint(self, model: ModelSize, workload: Workload, gpu_memory: int) -> Footprint:
        """What a sampler holds on each GPU, for the memory planner. The default is a plain copy of the model."""
        per_token = model.attention_layers * model.key_value_heads * model.head_width * model.itemsize
        return Footprint(
            weights=model.weight_bytes + model.adapter_parameters * model.itemsize,
            working=model.largest_layer(workload.prompt),
            cache_per_token=per_token,
            smallest_cache=workload.context * per_token,
        )

    def within(self, budget: Budget) -> Self:
        """The same engine, with the settings that keep it to the memory that the planner gives it."""
        return self


Sharing = Literal["alone", "in_turn", "at_once"]


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    path: str
    """The base model: a Hub id or a folder."""
    adapter: Path | None
    """A saved adapter to serve. A model that is trained has none, and gets its weights by `Sampler.update`."""
    skeleton: PreTrainedModel
    """The model on the meta device, with any adapter. What `update` will bring requires a gradient."""
    chat: ChatFormat
    device: torch.device
    context: int
    sharing: Sharing = "alone"
    """Whether other models use its GPUs: never, while it sleeps, or at any time."""
    scores: bool = False
    """It is a teacher, and will only be asked to `score`."""


class StandaloneEngine(Engine):
    """An engine that loads the model by itself, instead of running the learner's."""

    @property
    def gpus(self) -> int:
        """How many a sampler takes."""
        return 1

    def check_installed(self) -> None:
        """Raises Refused if it can't run here. It is called before a private Ray is started, so it is quick."""

    def check_model(self, model: ModelSize) -> None:
        """Raises Refused if it can't sample from this model while it is trained."""

    def spread_over(self, gpus: int, model: ModelSize) -> Self | None:
        """The same engine with a sampler on this many GPUs, or None if its settings or the model forbid that."""
        return self if gpus == self.gpus else None

    def for_teacher(self, gpus: int) -> Self:
        """The same engine, for another model on this many GPUs."""
        return self

    @abstractmethod
    def launch(self, model: ServedModel) -> Sampler: ...

    def start(self, policy: Policy, decode: Callable[[Sequence[int]], str]) -> Sampler:
        raise TypeError(f"{type(self).__name__} loads the model by itself: call `launch`")


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    messages: Sequence[Message]
    tools: Sequence[ToolSchema] = ()
    max_tokens: int | None = None
    temperature: float = 1.0
    seed: int = 0
    reasoning_mode: str | None = None
    time_limit: float = math.inf
    """The seconds that the episode has left. Only what `Reply.seconds` counts is held to it."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    message: Message
    """As `ChatFormat.parse` gives it."""
    ended: Literal["stop", "length"]
    context_tokens: int = 0
    """The prompt and the reply together, if the endpoint counts them."""
    thinking: str = ""
    """The text before the content, as the model wrote it, tags included. `rollout.include_thinking` shows it."""
    seconds: float = field(default=0.0, compare=False)
    """How long the endpoint took, without the time in our queue or spent on outages."""


class Endpoint(ABC):
    """A model behind an API. Any number of calls may be in flight."""

    @abstractmethod
    async def respond(self, request: ChatRequest) -> Reply:
        """Raises Unavailable for an outage, ValueError for messages that it rejects (too many tokens, say),
        and Refused for what no request can get past, such as a wrong key. It raises TimeoutError once the
        request passes its `time_limit`, and EpisodeFailed for another fault that the model could have caused.

        If the last message is the assistant's, the model continues it, and the reply holds the whole turn.
        """

    @abstractmethod
    async def close(self) -> None: ...


class RemoteEngine(Engine):
    """An engine for a model that is served elsewhere. It can be tested and evaluated, but not trained."""

    @abstractmethod
    def connect(self, model: str, secrets: Mapping[str, str]) -> Endpoint: ...

    def start(self, policy: Policy, decode: Callable[[Sequence[int]], str]) -> Sampler:
        raise self.training_refusal()

    @staticmethod
    def training_refusal() -> Refused:
        return Refused(
            "a chat endpoint can't be trained on-policy: it gives no token ids and takes no new weights",
            "train with rollout=torch, and keep the endpoint for `rnowflow test` and `rnowflow eval`",
        )
