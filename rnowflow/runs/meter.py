"""What a run has taken in time and money, over all the processes that have trained it."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class UsageMeter:
    """It runs from when it is made. `earlier` is the run's record as that stood then."""

    price_per_hour: float | None
    earlier: Mapping[str, Any] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    def reading(self) -> dict[str, Any]:
        """Fields of the run's record. The cost is None for as long as no price is known."""
        seconds, cost = time.monotonic() - self.started, self.earlier.get("cost")
        if self.price_per_hour:
            cost = (cost or 0.0) + seconds * self.price_per_hour / 3600
        return {"seconds": self.earlier.get("seconds", 0.0) + seconds, "cost": cost}

    def seconds_until(self, dollars: float | None) -> float:
        if dollars is None or not self.price_per_hour:
            return math.inf
        return float(3600 * (dollars - self.reading()["cost"]) / self.price_per_hour)
