"""What an evaluation samples, and what counts as passing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

_USUAL_TEMPERATURES = {1: 0.2, 4: 0.6, 8: 0.8}


@dataclass(frozen=True)
class EvalPlan:
    """The default is greedy pass@1."""

    temperatures: dict[int, float] = field(default_factory=lambda: {1: 0.0})
    """For each k of pass@k."""
    samples: int = 1
    """Episodes for each entry at each temperature, if that is more than the k's there need."""
    threshold: float = 1.0
    answer_pattern: str | None = None

    @property
    def rounds(self) -> dict[float, list[int]]:
        """The k's that share a temperature share their episodes."""
        rounds: dict[float, list[int]] = {}
        for k, temperature in sorted(self.temperatures.items()):
            rounds.setdefault(temperature, []).append(k)
        return rounds

    def size(self, ks: Iterable[int]) -> int:
        return max(self.samples, *ks)

    def sampling(self, wanted: Mapping[int, bool | None], given: Mapping[int, float | None]) -> dict[int, float]:
        """Its temperatures after changes. None leaves a k as it is; a temperature for one asks for it."""
        ks = {*self.temperatures, *(k for k in (*wanted, *given) if wanted.get(k) or given.get(k) is not None)}
        kept = {
            k: self.temperatures.get(k, usual_temperature(k)) for k in sorted(ks) if wanted.get(k) is not False
        }
        return kept | {k: one for k, one in given.items() if k in kept and one is not None}


def usual_temperature(k: int) -> float:
    """ReinforceNow's for 1, 4 and 8. Another k takes that of the next above it."""
    return next((one for own, one in _USUAL_TEMPERATURES.items() if k <= own), _USUAL_TEMPERATURES[8])
