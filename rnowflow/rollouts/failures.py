"""Failed episodes: the total that they are given, and how they are counted and shown."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rnowflow.redaction import redact
from rnowflow.types import Episode

log = logging.getLogger(__name__)


def with_failure_totals(episodes: Sequence[Episode], ceiling: float = 0.0) -> list[Episode]:
    """Give each failed episode the lowest of `ceiling` and the scored episodes' totals, so failing never pays."""
    totals = [episode.reward for episode in episodes if episode.error is None and episode.failure is None]
    lowest = min([ceiling, *totals])
    return [replace(episode, reward=lowest) if episode.failure else episode for episode in episodes]


class FailureTally:
    """Counts failed and left-out episodes by kind. The first of each kind is shown, and the rest are logged."""

    def __init__(self) -> None:
        self.failed: Counter[str] = Counter()
        """By `Failure.kind`."""
        self.left_out: Counter[str] = Counter()
        """By `Episode.ended`."""

    def add(self, episode: Episode, place: str) -> None:
        """Count the episode if it failed or was left out. `place` names its row, as in "train.jsonl:3"."""
        if episode.error is not None:
            counts, kind = self.left_out, episode.ended
            message = f"An episode of {place} is left out: {episode.error}"
        elif episode.failure:
            counts, kind = self.failed, redact(episode.failure.kind)
            message = f"An episode of {place} counts as failed: {episode.failure}"
        else:
            return
        counts[kind] += 1
        log.log(logging.WARNING if counts[kind] == 1 else logging.DEBUG, "%s", redact(message))
