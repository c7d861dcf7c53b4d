"""Computes the keys and values of new prompts in one pass, reusing every prefix that is already known."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rnowflow.modeling import Policy, causal_attention, common_prefix, positions_of
from rnowflow_plugins.engines.torch.cache import States


@dataclass(eq=False)
class Prefix:
    tokens: tuple[int, ...]
    states: States = field(default_factory=list)
    """Those of the tokens after `root`."""
    root: "Prefix | None" = None
    """What it grew from: a finished turn from its prompt, and the next turn's context from that turn."""
    logits: Tensor = field(default_factory=Tensor)
    """Those that follow it, once it has been prefilled."""

    @property
    def prompt(self) -> "Prefix":
        return self.root.prompt if self.root else self

    @property
    def start(self) -> int:
        return len(self.root.tokens) if self.root else 0

    def parts(self, index: int) -> list[Tensor]:
        """One of the states of all its tokens."""
        return [*(self.root.parts(index) if self.root else ()), self.states[index]]


def prefill(policy: Policy, prompts: Sequence[Prefix], known: Sequence[Prefix] = ()) -> None:
    """Fill in the prompts' states and logits. One without a root goes on from what it has most in common with."""
    sources, depths = [], []
    tokens: list[int] = []
    positions: list[int] = []
    last_rows = []
    candidates = list(known)
    for prompt in prompts:
        if prompt.root:
            depth, source = prompt.start, prompt.root
        else:
            head = prompt.tokens[:-1]  # the last token always runs, since its logits are wanted
            matches = ((common_prefix(other.tokens, head), other) for other in candidates)
            depth, source = max(matches, key=lambda match: match[0], default=(0, prompt))
            candidates.append(prompt)
        sources.append(source)
        depths.append(depth)
        tokens += prompt.tokens[depth:]
        positions += positions_of(prompt.tokens)[depth:-1]
        last_rows.append(len(tokens) - 1)
    lengths = [len(prompt.tokens) - depth for prompt, depth in zip(prompts, depths, strict=True)]
    filled: list[list[Tensor]] = [[] for _ in prompts]
    for prompt, states in zip(prompts, filled, strict=True):
        prompt.states = states

    def extend(at: int, fresh: Tensor) -> Tensor:
        prompt, depth, index = prompts[at], depths[at], len(filled[at])
        borrowed = [sources[at].states[index][:, :depth]] if depth > prompt.start else []
        filled[at].append(torch.cat([*borrowed, fresh], dim=1))
        return torch.cat(prompt.parts(index), dim=1) if prompt.root else filled[at][index]

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        outputs = []
        pieces = (x[0].split(lengths, dim=1) for x in (query, key, value))
        for at, (queries, *fresh) in enumerate(zip(*pieces, strict=True)):
            keys, values = [extend(at, state) for state in fresh]
            outputs.append(causal_attention(queries[None], keys[None], values[None], scale, window))
        return torch.cat(outputs, dim=2)

    for prompt, logits in zip(prompts, policy.logits(tokens, positions, last_rows, attend), strict=True):
        prompt.logits = logits
