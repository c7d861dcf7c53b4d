"""The plan of an evaluation: what it samples, and what counts as passing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

_DEFAULT_TEMPERATURES = {1: 0.2, 4: 0.6, 8: 0.8}


@dataclass(frozen=True)
class EvalPlan:
    """The pass@k measures that an eval reports, and how it samples them. The default is greedy pass@1."""

    temperatures: dict[int, float] = field(default_factory=lambda: {1: 0.0})
    """The sampling temperature for each k of pass@k."""
    samples: int = 1
    """The minimum number of episodes for each entry at each temperature."""
    threshold: float = 1.0
    """The score that an episode's rewards must reach for it to pass."""
    answer_pattern: str | None = None
    """A regular expression that extracts a reply's answer, for majority@k."""

    @property
    def rounds(self) -> dict[float, list[int]]:
        """The values of k at each temperature. Those that share a temperature also share their episodes."""
        rounds: dict[float, list[int]] = {}
        for k, temperature in sorted(self.temperatures.items()):
            rounds.setdefault(temperature, []).append(k)
        return rounds

    def group_size(self, ks: Iterable[int]) -> int:
        """Return the number of episodes that an entry needs to estimate pass@k for all of `ks`."""
        return max(self.samples, *ks)

    def sampling(self, wanted: Mapping[int, bool | None], given: Mapping[int, float | None]) -> dict[int, float]:
        """Return `temperatures` with each k switched on or off by `wanted`, and set to its `given` temperature.

        None leaves a k as it is. Giving a temperature also switches that k on, unless `wanted` switches it off.
        """
        overrides = {k: temperature for k, temperature in given.items() if temperature is not None}
        temperatures = {k: default_temperature(k) for k in wanted if wanted[k]} | self.temperatures | overrides
        return {k: temperatures[k] for k in sorted(temperatures) if wanted.get(k) is not False}


def default_temperature(k: int) -> float:
    """Return ReinforceNow's temperature for pass@1, 4 or 8. Any other k takes that of the next larger one."""
    larger = (temperature for known_k, temperature in _DEFAULT_TEMPERATURES.items() if k <= known_k)
    return next(larger, _DEFAULT_TEMPERATURES[8])
