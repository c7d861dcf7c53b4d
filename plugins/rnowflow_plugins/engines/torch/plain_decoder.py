"""Decoding for models that can't share prefixes: one group at a time, with the model's own cache."""

import inspect
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from rnowflow.api import Refused
from rnowflow.modeling import Policy
from rnowflow_plugins.engines.generation import Generation
from rnowflow_plugins.engines.torch.sampling import sample_tokens

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class PlainDecoder:
    """A decoder that batches only equal prompts, so that there is no padding for a recurrent layer to read."""

    def __init__(self, policy: Policy, max_sequences: int) -> None:
        self._model = policy.model
        self._forward_parameters = inspect.signature(policy.model.forward).parameters
        self._max_sequences = max_sequences
        self._waiting: deque[Generation] = deque()
        self._group: list[Generation] = []
        self._sequences = torch.empty(0)
        self._cache: dict[str, Any] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._group)

    @torch.inference_mode()
    def step(self, arrived: Sequence[Generation]) -> list[Generation]:
        self._waiting += arrived
        if not self._group:
            self._start_group()
        rows = [row for row, generation in enumerate(self._group) if not generation.over]
        live = [self._group[row] for row in rows]
        if live:
            sample_tokens(live, self._next_logits()[rows])
        if all(generation.over for generation in self._group):
            self._group, self._cache = [], {}
        else:
            # Not every cache can drop a row, so a finished sequence repeats its last token and is ignored.
            newest = [generation.tokens[-1:] or [0] for generation in self._group]
            self._sequences = torch.cat([self._sequences, self._sequences.new_tensor(newest)], dim=1)
        return [generation for generation in live if generation.over]

    def _start_group(self) -> None:
        prompt = self._waiting[0].request.prompt
        if min(prompt) < 0:
            cause = "images need shared prefixes, and this model takes the path without them"
            raise Refused(cause, "use text only, or another model")
        while (
            self._waiting and self._waiting[0].request.prompt == prompt and len(self._group) < self._max_sequences
        ):
            self._group.append(self._waiting.popleft())
        self._sequences = torch.tensor([prompt] * len(self._group), device=self._model.device)

    def _next_logits(self) -> torch.Tensor:
        rows, length = self._sequences.shape
        start = length - 1 if self._cache else 0
        positions = torch.arange(start, length, device=self._model.device).expand(rows, -1)
        optional = {"position_ids": positions, "logits_to_keep": 1}
        output = self._model(
            input_ids=self._sequences[:, start:],
            use_cache=True,
            **self._cache,
            **{name: value for name, value in optional.items() if name in self._forward_parameters},
        )
        self._cache = dict([(name, value) for name, value in output.items() if name in _CACHE_NAMES][:1])
        logits: torch.Tensor = output.logits[:, -1]
        return logits
