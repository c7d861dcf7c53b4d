"""Reports a run's failed and left-out episodes, and stops a run that can learn nothing because of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rnowflow.errors import Failed
from rnowflow.rollouts.failures import BAD_PROMPT, FailureTally
from rnowflow.runs.folder import RunFolder
from rnowflow.types import Group

_BROKEN_GROUPS, _BROKEN_EPISODES = 8, 32
_PATIENCE_ONCE_IT_WORKED = 4


@dataclass
class _Streak:
    """The failures of one reward, or of episodes before any reward ran, since the last success."""

    groups: int = 0
    episodes: int = 0
    example: str = ""
    patience: int = 1

    @property
    def is_broken(self) -> bool:
        return self.groups >= self.patience * _BROKEN_GROUPS and self.episodes >= self.patience * _BROKEN_EPISODES


class FailureGuard:
    """A reward counts as broken once it has failed on many episodes of many prompts, with no score between."""

    def __init__(self, data_file: str, run: RunFolder) -> None:
        self._tally = FailureTally()
        self._data_file = data_file
        self._streaks: defaultdict[str | None, _Streak] = defaultdict(_Streak)
        self._any_scored = any(
            row.get("episodes/total", 0) > row.get("episodes/errors", 0) + row.get("episodes/failed", 0)
            for row in run.metrics()
        )

    def inspect(self, step: int, groups: Sequence[Group], *, last: bool) -> None:
        """Raises Failed before the step is trained on, so that a resumed run takes it again."""
        placed = [
            (f"{self._data_file}:{group.entry.line}", episode) for group in groups for episode in group.episodes
        ]
        lost = [
            f"{place}: {episode.error}"
            for place, episode in placed
            if episode.error and episode.ended != BAD_PROMPT
        ]
        if lost and all(episode.error for _, episode in placed):
            raise Failed(f"No episode of step {step} could be scored. The first:\n{lost[0]}")

        self._extend_streaks(groups)
        self._any_scored |= any(episode.scored for _, episode in placed)
        for reward, streak in self._streaks.items():
            if streak.is_broken or (last and streak.episodes and not self._any_scored):
                what = f"The reward {reward} has failed on" if reward else "No reward could run on"
                raise Failed(
                    f"{what} {streak.episodes} episodes in a row, so the run stops at step {step}. "
                    f"One of them:\n{streak.example}"
                )
        for place, episode in placed:
            self._tally.add(episode, place)

    def _extend_streaks(self, groups: Sequence[Group]) -> None:
        worked: set[str | None] = set()
        for group in groups:
            failures = [episode.failure for episode in group.episodes if episode.failure]
            for reward in {failure.reward for failure in failures}:
                self._streaks[reward].groups += 1
            for failure in failures:
                self._streaks[failure.reward].episodes += 1
                self._streaks[failure.reward].example = f"{self._data_file}:{group.entry.line}: {failure}"
            worked.update(name for episode in group.episodes for name in episode.scores)
            worked.update(None for episode in group.episodes if episode.scored)
        for reward in worked:
            self._streaks[reward] = _Streak(patience=_PATIENCE_ONCE_IT_WORKED)
