"""Measures a run's time and cost, summed over all the processes that have trained it."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class UsageMeter:
    """Counts time and cost from its creation, and adds them to those in `earlier`, the run's record so far."""

    price_per_hour: float | None
    earlier: Mapping[str, Any] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    def reading(self) -> dict[str, Any]:
        """Return `seconds` and `cost` for the run's record. The cost is None as long as no price is known."""
        seconds, cost = time.monotonic() - self.started, self.earlier.get("cost")
        if self.price_per_hour:
            cost = (cost or 0.0) + seconds * self.price_per_hour / 3600
        return {"seconds": self.earlier.get("seconds", 0.0) + seconds, "cost": cost}

    def seconds_until(self, dollars: float | None) -> float:
        """Return the time until the cost reaches `dollars`. It is infinite without a budget or a price."""
        if dollars is None or not self.price_per_hour:
            return math.inf
        return float(3600 * (dollars - self.reading()["cost"]) / self.price_per_hour)
