"""The values of one metric over a run's steps, with the statistics that rules need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

_WINDOWS_PER_SERIES = 5
_MIN_WINDOW, _MAX_WINDOW = 3, 200


@dataclass(frozen=True)
class Series:
    """One metric over the steps that have it.

    Most statistics use levels, which are moving averages over a window of a fifth of the steps. The levels of an
    empty series are NaN, so every comparison with them is false.
    """

    steps: Sequence[int]
    values: Sequence[float]

    def __len__(self) -> int:
        return len(self.values)

    @property
    def window(self) -> int:
        """The number of steps that each level averages."""
        return min(len(self), max(_MIN_WINDOW, min(len(self) // _WINDOWS_PER_SERIES, _MAX_WINDOW)))

    @cached_property
    def levels(self) -> list[float]:
        """The mean of each window, by the index at which it starts."""
        sums, size = [0.0, *accumulate(self.values)], self.window
        return (
            [(end - start) / size for start, end in zip(sums, sums[size:], strict=False)] if size else [math.nan]
        )

    @property
    def start(self) -> float:
        """The first value. It shows the untrained model, even in a run that changes within the first window."""
        return self.values[0] if self.values else math.nan

    @property
    def early(self) -> float:
        """The mean of the first window."""
        return self.levels[0]

    @property
    def late(self) -> float:
        """The mean of the last window."""
        return self.levels[-1]

    @property
    def mean(self) -> float:
        return sum(self.values) / len(self) if self.values else math.nan

    @property
    def peak(self) -> float:
        """The mean of the highest window."""
        return max(self.levels)

    @property
    def peak_step(self) -> int:
        """The step in the middle of the highest window."""
        return self.steps[self.levels.index(self.peak) + self.window // 2]

    @property
    def all_steps(self) -> tuple[int, int]:
        """The first step and the last."""
        return self.steps[0], self.steps[-1]

    @cached_property
    def margin(self) -> float:
        """The standard error of the difference between two levels.

        It is estimated from the differences between neighbouring steps, so a trend doesn't inflate it.
        """
        squares = [(after - before) * (after - before) for before, after in pairwise(self.values)]
        return math.sqrt(sum(squares) / len(squares) / self.window) if squares else math.inf

    @cached_property
    def trend(self) -> float:
        """The slope of a fitted line, in standard errors. Beyond about 2 or -2, the trend is not noise."""
        count, mean = len(self), self.mean
        moment = sum((index - (count - 1) / 2) * (value - mean) for index, value in enumerate(self.values))
        noise = self.margin * math.sqrt(self.window / 2) * math.sqrt(count * (count**2 - 1) / 12)
        return moment / noise if 0 < noise < math.inf else 0.0

    def recent(self, share: float) -> "Series":
        """Return the last `share` of the series."""
        start = int(len(self) * (1 - share))
        return Series(self.steps[start:], self.values[start:])

    def since(self, threshold: float, *, above: bool = True) -> tuple[int, int]:
        """Return the first and last step of the final stretch in which the level is past `threshold`."""
        within = [index for index, level in enumerate(self.levels) if (level > threshold) != above]
        return self.steps[min(max(within, default=-1) + 1, len(self) - 1)], self.steps[-1]
