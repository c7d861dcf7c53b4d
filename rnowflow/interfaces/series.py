"""One metric over the steps that have it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

_WINDOWS = 5
_NARROWEST, _WIDEST = 3, 200


@dataclass(frozen=True)
class Series:
    """Its levels are means over a window of a fifth of its steps. Those of an empty one are NaN."""

    steps: Sequence[int]
    values: Sequence[float]

    def __len__(self) -> int:
        return len(self.values)

    @property
    def window(self) -> int:
        return min(len(self), max(_NARROWEST, min(len(self) // _WINDOWS, _WIDEST)))

    @cached_property
    def levels(self) -> list[float]:
        """Of each window, by where it starts."""
        sums, size = [0.0, *accumulate(self.values)], self.window
        return (
            [(end - start) / size for start, end in zip(sums, sums[size:], strict=False)] if size else [math.nan]
        )

    @property
    def start(self) -> float:
        """The very first value, which is the untrained model's even in a run that changes at once."""
        return self.values[0] if self.values else math.nan

    @property
    def early(self) -> float:
        return self.levels[0]

    @property
    def late(self) -> float:
        return self.levels[-1]

    @property
    def mean(self) -> float:
        return sum(self.values) / len(self) if self.values else math.nan

    @property
    def peak(self) -> float:
        return max(self.levels)

    @property
    def peak_step(self) -> int:
        """The middle of the highest window."""
        return self.steps[self.levels.index(self.peak) + self.window // 2]

    @property
    def late_steps(self) -> tuple[int, int]:
        return self.steps[-self.window], self.steps[-1]

    @property
    def all_steps(self) -> tuple[int, int]:
        return self.steps[0], self.steps[-1]

    @cached_property
    def margin(self) -> float:
        """The standard error of a difference of two levels. It comes from neighbours, so a trend adds nothing."""
        squares = [(after - before) * (after - before) for before, after in pairwise(self.values)]
        return math.sqrt(sum(squares) / len(squares) / self.window) if squares else math.inf

    @cached_property
    def trend(self) -> float:
        """A fitted line's slope in standard errors. Above 2 or so it rises, and below -2 it falls."""
        count, mean = len(self), self.mean
        moment = sum((at - (count - 1) / 2) * (value - mean) for at, value in enumerate(self.values))
        noise = self.margin * math.sqrt(self.window / 2) * math.sqrt(count * (count**2 - 1) / 12)
        return moment / noise if 0 < noise < math.inf else 0.0

    def recent(self, share: float) -> "Series":
        start = int(len(self) * (1 - share))
        return Series(self.steps[start:], self.values[start:])

    def since(self, threshold: float, *, above: bool = True) -> tuple[int, int]:
        """The steps over which its level has been past a threshold without a break."""
        clear = (at for at in reversed(range(len(self.levels))) if (self.levels[at] > threshold) != above)
        return self.steps[min(next(clear, -1) + 1, len(self) - 1)], self.steps[-1]
