"""`tracker=none`: the run's folder is the only record."""

from dataclasses import dataclass

from rnowflow.api import RunInfo, Tracker


@dataclass(frozen=True)
class NoTracker(Tracker):
    """A tracker that records nothing."""

    def start(self, run: RunInfo) -> None:
        return None


def rnowflow_trackers() -> dict[str, type[Tracker]]:
    return {"none": NoTracker}
