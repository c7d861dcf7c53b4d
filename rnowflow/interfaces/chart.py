"""All that a rule may know of a run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rnowflow.interfaces.series import Series

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Chart:
    rows: Sequence[Row]
    """Those of metrics.jsonl."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """By dotted key. Another trainer's run has none."""
    held_out: Sequence[tuple[int, Row]] = ()
    """The held-out results with their steps, in order. All were measured alike, so they can be compared."""
    rollouts: Callable[[int], Sequence[Row]] = lambda step: ()
    _series: dict[tuple[str, ...], Series] = field(default_factory=dict, repr=False)

    def __getitem__(self, key: str) -> Series:
        """Without the steps that lack it, or where it was not finite."""
        if (key,) not in self._series:
            rows = [row for row in self.rows if row.get(key) is not None and math.isfinite(row[key])]
            self._series[key,] = Series([row["step"] for row in rows], [row[key] for row in rows])
        return self._series[key,]

    def share(self, *parts: str, of: str) -> Series:
        """The sum of some counts over another, for the steps where that is not 0. A missing count is 0."""
        if (*parts, of) not in self._series:
            rows = [row for row in self.rows if row.get(of)]
            values = [sum(row.get(part) or 0 for part in parts) / row[of] for row in rows]
            self._series[*parts, of] = Series([row["step"] for row in rows], values)
        return self._series[*parts, of]

    @cached_property
    def keys(self) -> frozenset[str]:
        """The metrics that any step has, and `eval` if there are held-out results."""
        keys = frozenset(["eval"] if self.held_out else []).union(*self.rows)
        # Distillation without rewards logs a total of 0, which says nothing.
        return keys if any(key.startswith("rewards/") for key in keys) else keys - {"reward/mean"}

    @cached_property
    def rewards(self) -> dict[str, Series]:
        return {key.removeprefix("rewards/"): self[key] for key in sorted(self.keys) if key.startswith("rewards/")}

    @cached_property
    def gains(self) -> dict[str, Series]:
        """The rewards without the penalties, which are those that have been below 0 and never above."""
        return {
            name: series
            for name, series in self.rewards.items()
            if not min(series.values, default=0) < 0 >= max(series.values)
        }

    @cached_property
    def best_reward(self) -> float:
        """What a total could reach, if each reward goes up to 1 or to the most that was seen."""
        return max(1, len(self.gains), *self["reward/max"].values, *self["reward/mean"].values)

    @property
    def mastered(self) -> bool:
        """Whether the model now earns about all that there is to earn."""
        passed = self.share("episodes/passed", of="episodes/total")
        return passed.late >= 0.85 or self["reward/mean"].late >= 0.85 * self.best_reward

    @property
    def progress(self) -> float:
        """The share of the way from the first step's reward to the best that the run has come."""
        reward = self["reward/mean"]
        start = min(reward.start, reward.early)
        return (reward.late - start) / (self.best_reward - start) if self.best_reward > start else 0.0

    @property
    def learning(self) -> bool:
        """Whether the reward has risen, beyond its noise."""
        reward = self["reward/mean"]
        return reward.late > reward.early and (
            reward.trend > 2.5 or reward.late - reward.early > 3 * reward.margin
        )

    def latest_rollouts(self, steps: int = 5) -> list[Row]:
        return [one for row in self.rows[-steps:] for one in self.rollouts(row["step"])]

    def scaled(self, key: str, factor: float) -> list[str]:
        """The override that multiplies a setting, if the run has it."""
        if not (value := self.settings.get(key)):
            return []
        return [f"{key}={max(1, round(value * factor)) if isinstance(value, int) else f'{value * factor:.2g}'}"]
