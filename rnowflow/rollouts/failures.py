"""Failed episodes: the total that they are given, and how they are counted and shown."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from rnowflow.redaction import redact
from rnowflow.types import Episode, Group

log = logging.getLogger(__name__)

BAD_PROMPT = "bad_prompt"

_ROWS_SHOWN = 5


def with_failure_totals(episodes: Sequence[Episode], ceiling: float = 0.0) -> list[Episode]:
    """Give each failed episode the lowest of `ceiling` and the scored episodes' totals, so failing never pays."""
    totals = [episode.reward for episode in episodes if episode.scored]
    lowest = min([ceiling, *totals])
    return [replace(episode, reward=lowest) if episode.failure else episode for episode in episodes]


def mean_scores(groups: Sequence[Group]) -> dict[str, float]:
    """Each reward's mean. A score that a failure prevented counts as the lowest of 0 and the others."""
    scores: defaultdict[str, list[float]] = defaultdict(list)
    missing: Counter[str] = Counter()
    counted = [(group.entry, episode) for group in groups for episode in group.episodes if episode.error is None]
    for _, episode in counted:
        for name, score in episode.scores.items():
            scores[name].append(score)
    from_config = scores.keys() - {name for entry, _ in counted for name in entry.rewards}
    for entry, episode in counted:
        if episode.failure:
            missing.update({*entry.rewards, *from_config, episode.failure.reward or ""} - {"", *episode.scores})
    return {
        name: fmean(scores[name] + [min([0.0, *scores[name]])] * missing[name])
        for name in sorted({*scores, *missing})
    }


class FailureTally:
    """Counts failed and left-out episodes by kind. The first of each kind is shown, and the rest are logged."""

    def __init__(self) -> None:
        self.failed: Counter[str] = Counter()
        """By `Failure.kind`."""
        self.left_out: Counter[str] = Counter()
        """By `Episode.ended`."""
        self._shown: set[str] = set()

    def add(self, episode: Episode, place: str) -> None:
        """Count the episode if it failed or was left out. `place` names its row, as in "train.jsonl:3"."""
        if episode.error is not None:
            self.left_out[episode.ended] += 1
            # An unusable prompt is a fault of its row, so the first few rows are named.
            kind = place if episode.ended == BAD_PROMPT and len(self._shown) < _ROWS_SHOWN else episode.ended
            self._log(kind, f"Left out: {place}: {episode.error}")
        elif episode.failure:
            self.failed[redact(episode.failure.kind)] += 1
            self._log(episode.failure.kind, f"Counted as failed: {place}: {episode.failure}")

    def _log(self, kind: str, message: str) -> None:
        log.log(logging.DEBUG if kind in self._shown else logging.WARNING, "%s", redact(message))
        self._shown.add(kind)
