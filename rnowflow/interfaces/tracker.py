"""The part that records runs outside their folders."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    name: str
    project: str
    parameters: Mapping[str, str]
    home: Path
    """The user's rnowflow folder, for a tracker's local store."""
    parent: str | None = None
    """The tracker's id of the sweep that this run belongs to."""
    resumes: str | None = None
    """The tracker's id of this run, if it has been tracked before."""


class TrackerRun(ABC):
    """One tracked run. The core calls it from a background thread, and outlives its exceptions."""

    id: str
    """The core records it with the run. It may change in `set_metrics`."""

    @abstractmethod
    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """The same step can come more than once, with other metrics or with the same."""

    def flush(self) -> None:  # noqa: B027
        """Send any metrics that were held back to go in one batch. It is called whenever no more are waiting."""

    def set_metrics(self, history: Mapping[int, Mapping[str, float]]) -> None:
        """Make the curves equal `history`, which is all that the run's folder holds, by step.

        It is called when a run starts, resumes or goes back. The tracker may then lack points, and may hold some
        of steps that were abandoned. By default every step is logged again.
        """
        for step, metrics in history.items():
            self.log_metrics(step, metrics)

    def missing_rollouts(self, steps: Sequence[int]) -> Sequence[int]:
        """Those of `steps` whose rollouts the tracker lacks. The core sends them again."""
        return ()

    @abstractmethod
    def log_rollouts(self, step: int, rollouts: Sequence[Mapping[str, Any]]) -> None: ...

    def log_note(self, step: int, name: str, text: str) -> None:  # noqa: B027
        """A finding of the doctor's, or what a guard has done about one."""

    @abstractmethod
    def finish(self, state: Literal["finished", "stopped", "failed"]) -> None: ...


class Tracker(ABC):
    @abstractmethod
    def start(self, run: RunInfo) -> TrackerRun | None:
        """None means that nothing is tracked."""

    def viewer_command(self, home: Path, port: int) -> list[str] | None:
        """The command behind `rnowflow ui`. It must listen on loopback only."""
        return None
