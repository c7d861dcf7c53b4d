"""Preallocated keys and values.

A prompt's states are stored once, however many sequences continue it. Each sequence stores only its own tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from rnowflow.modeling import Policy

States = Sequence[Tensor] | Tensor
"""Keys, then values, for each layer in turn. Each is (heads, tokens, dim)."""


class Shape(NamedTuple):
    rows: int
    width: int

    @property
    def size(self) -> int:
        return self.rows * self.width

    def holds(self, other: "Shape") -> bool:
        return self.rows >= other.rows and self.width >= other.width


class Step(NamedTuple):
    """One new token for each of the first rows of the own store. Row i continues prompt `prompt_of[i]`."""

    tokens: list[int]
    positions: list[int]
    prompt_of: list[int]
    own_lengths: list[int]
    prompt_lengths: list[int]


class Store(ABC):
    """Rows of states, each with room for the same number of tokens."""

    shape: Shape

    @abstractmethod
    def read(self, row: int, length: int) -> States: ...

    @abstractmethod
    def copy(self, row: int, length: int) -> States: ...

    @abstractmethod
    def write(self, row: int, states: States, start: int = 0) -> None: ...


class Cache(ABC):
    """A store for prompts, a store for each sequence's own tokens, and a way to decode from them."""

    prompts: Store
    own: Store
    prefill_cost = 1
    """How many decoding steps the smallest prefill takes as long as."""

    def __init__(self, policy: Policy, layout: Sequence[Tensor], cache_bytes: int) -> None:
        """`layout` is the states of one token."""
        self._policy, self._layout = policy, layout
        self.capacity = cache_bytes // sum(state.nbytes for state in layout)
        self.clear()

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def resize(self, prompts: Shape, own: Shape) -> None:
        """Keeps what lies inside the new shapes."""

    @abstractmethod
    def decode(self, step: Step) -> Tensor:
        """Store the new tokens' states, and return the logits that follow them."""


def round_up(number: int, unit: int) -> int:
    return number + -number % unit
