"""The parts that load a model, and turn its conversations into tokens and back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from rnowflow.types import Message, ToolSchema

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    reasoning_mode: str | None = None
    tool_format: str | None = None
    """How the model writes tool calls. None finds that out from its chat template."""
    now: datetime
    """The date for templates that print one. It is the run's start, so a resumed run sees the same prompts."""
    base: str | None = None
    """Where the model's config and processor are, if the tokenizer is loaded from an adapter's folder."""
    uses_tools: bool = False
    """Whether the project offers tools or its rows hold calls. A saved template then has to print them."""
    teaches_reasoning: bool = False
    """Whether SFT rows hold reasoning. Without a `reasoning_mode`, that switches the model's thinking on."""


class ChatFormat(ABC):
    """Turns messages into token ids, and sampled ids into a message.

    Messages are OpenAI's. An image is the part `{"type": "image_url", "image_url": {"url": DATA_URL}}`.
    """

    stop_ids: frozenset[int]
    stop_texts: tuple[str, ...] = ()
    thinks: bool = False
    """Whether the model thinks before it answers, under the options that this format was loaded with."""
    can_disable_thinking: bool = False
    """Whether `reasoning_mode="disabled"` switches its thinking off."""

    @abstractmethod
    def render(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> tuple[int, ...]:
        """The prompt for the next assistant turn. Raises ValueError if the format can't hold the messages."""

    def extend(
        self,
        tokens: Sequence[int],
        history: Sequence[Message],
        added: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
    ) -> tuple[int, ...]:
        """The prompt after `added`, the tool results or user messages that follow the model's last turn.

        `tokens` is that turn's prompt and its sampled ids, and `history` the same as messages. The result starts
        with `tokens`, unless the format rewrites history; then the episode goes on in a new segment.
        """
        return self.render([*history, *added], tools)

    def render_prefill(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()
    ) -> tuple[tuple[int, ...], list[int]]:
        """For messages that end with an unfinished assistant turn: its prompt, and the reply so far."""
        prompt, reply = self.render_turn(messages, tools)
        return prompt, reply[:-1]

    @abstractmethod
    def parse(self, prompt: Sequence[int], sampled: Sequence[int], tools: Sequence[ToolSchema] = ()) -> Message:
        """The assistant's message: `content`, `reasoning_content` if it thought, `tool_calls` if it made any.

        Without `tools`, all is content. A call that is cut off or malformed is a call too: its `arguments` is
        the text as written, and its name "" if none can be read. The core gives an id to calls that have none.
        """

    def written_thinking(self, prompt: Sequence[int], sampled: Sequence[int]) -> str:
        """The text before the reply's content: the thinking as the model wrote it, in `<think>` tags.

        The tags are closed only if the model ended its thought. The text is empty if it didn't think.
        """
        thinking = self.parse(prompt, sampled).get("reasoning_content")
        return "" if thinking is None else f"<think>{thinking}</think>\n\n"

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of text that follows other text."""

    @abstractmethod
    def render_document(self, text: str) -> list[int]:
        """Raw text as pretraining would have shown it, from a start token to an end token."""

    def as_turns(self, messages: Sequence[Message]) -> list[Message]:
        """The same conversation in turns that this model can take. Some make only one call in a turn."""
        return list(messages)

    @abstractmethod
    def render_turn(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()
    ) -> tuple[tuple[int, ...], list[int]]:
        """For messages that end with the assistant's: its prompt, and its reply up to the stop token."""

    @abstractmethod
    def shorten(self, text: str, tokens: int) -> str:
        """The start of `text` that fits in this many tokens. Its cost doesn't grow with the part cut off."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the tokenizer and chat template beside a trained adapter."""


_ALL = slice(None)


class ReadWeight(Protocol):
    """Reads a parameter, or a range of its rows, into host memory."""

    def __call__(self, name: str, rows: slice = ...) -> torch.Tensor: ...


class ModelFamily(ABC):
    """Loads one kind of model from a Hub id or a folder."""

    @abstractmethod
    def count_parameters(self, path: str) -> int:
        """The model's size, found without downloading its weights."""

    @abstractmethod
    def load_model(
        self, path: str, device: torch.device, dtype: torch.dtype, *, quantized: bool = False
    ) -> PreTrainedModel:
        """`quantized` asks for linear layers of 4 bits, as QLoRA trains on."""

    def load_skeleton(self, path: str, dtype: torch.dtype) -> PreTrainedModel:
        """The same model on the meta device, which holds no weights."""
        import torch

        return self.load_model(path, torch.device("meta"), dtype)

    def stream_model(self, path: str, dtype: torch.dtype) -> tuple[PreTrainedModel, ReadWeight]:
        """A model whose buffers are on the CPU, and a function that reads the values of its parameters.

        Each rank reads only its own rows of them. This default saves no memory: it loads the whole model.
        """
        import torch

        model = self.load_model(path, torch.device("cpu"), dtype)
        weights = model.state_dict()
        return model, lambda name, rows=_ALL: weights[name] if rows == _ALL else weights[name][rows]

    def quantization(self, path: str) -> str | None:
        """The format of a checkpoint that is stored quantised, such as "MXFP4", "FP8" or "INT4"."""
        return None

    def stored_bytes(self, path: str, dtype: torch.dtype) -> int:
        """The size of the weights in an engine that keeps a quantised checkpoint quantised, as vLLM does."""
        return self.count_parameters(path) * dtype.itemsize

    @abstractmethod
    def load_format(self, path: str, options: ChatOptions) -> ChatFormat: ...

    def image_inputs(
        self, model: PreTrainedModel, tokens: Sequence[int], positions: Sequence[int]
    ) -> dict[str, Any]:
        """The model's arguments, in place of `input_ids` and `position_ids`, for a row that holds a `Patch`.

        The row may hold several sequences, and any part of an image.
        """
        raise NotImplementedError(f"{type(self).__name__} loads no model that reads images")
