"""The part that recognises one way in which a run goes wrong."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from rnowflow.interfaces.chart import Chart


@dataclass(frozen=True)
class Source:
    title: str
    url: str


@dataclass(frozen=True)
class Check:
    """What a run says of a cause. `holds` is None if it can't tell."""

    holds: bool | None
    observed: str = ""
    overrides: Sequence[str] = ()


@dataclass(frozen=True)
class Cause:
    text: str
    fix: str
    check: Callable[[Chart], Check] = lambda chart: Check(None)


@dataclass(frozen=True)
class Symptom:
    evidence: str
    steps: tuple[int, int]
    """From where it began to where it was last seen. A guard rolls back to before the first."""
    serious: bool = True
    shown_by: Callable[[Mapping[str, Any]], bool] | None = None
    """Picks an example among the last step's rollouts."""


class Rule(ABC):
    summary: ClassVar[str]
    keywords: ClassVar[str] = ""
    """Other words for it, which `doctor --symptom` searches."""
    source: ClassVar[Source | None] = None
    causes: ClassVar[Sequence[Cause]] = ()
    """The likeliest first. Those that their check confirms move up, and those that it refutes down."""
    needs: ClassVar[Sequence[str]] = ()
    """Metrics without which it is passed over. The report marks it on the curve of the first."""
    min_steps: ClassVar[int] = 1
    depth: ClassVar[int] = 1
    """Findings are listed from root causes, at 2, to what follows from them, at 0."""

    @abstractmethod
    def examine(self, chart: Chart) -> Symptom | None:
        """It also runs during training, so it should read metrics only. Checks may read rollouts."""
