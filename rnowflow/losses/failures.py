"""The reward that a failed episode is trained on."""

from collections.abc import Sequence
from dataclasses import replace

from rnowflow.types import Episode


def with_failure_totals(episodes: Sequence[Episode], ceiling: float = 0.0) -> list[Episode]:
    """Give each failed episode the minimum of `ceiling` and the scored rewards, so that failing never pays."""
    totals = [episode.reward for episode in episodes if episode.scored]
    lowest = min([ceiling, *totals])
    return [replace(episode, reward=lowest) if episode.failure else episode for episode in episodes]
