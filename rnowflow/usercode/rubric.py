"""How an entry's rewards combine: their order, their weights, and which of them decide a pass."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rnowflow.project.load import Project
from rnowflow.project.penalties import is_penalty
from rnowflow.types import Entry
from rnowflow.usercode.client import FunctionInfo


@dataclass(frozen=True)
class Criterion:
    """One reward, with what its decorator, its code and the config say of it."""

    name: str
    function: FunctionInfo
    weight: float
    decides_pass: bool | None
    """None if it is unmarked."""
    penalty: bool | None
    """Whether it can only subtract. None if neither its code nor its name shows that."""

    @property
    def only_logged(self) -> bool:
        return not (self.weight or self.decides_pass or self.function.precondition)

    def is_penalty(self, score: float) -> bool:
        if self.penalty is not None:
            return self.penalty and score <= 0
        return score > -1 and math.copysign(1, score) < 0  # -1 is how many graders say "wrong"


class Rubric:
    """The criteria of a project's entries."""

    def __init__(self, project: Project) -> None:
        self._config, self._rewards = project.settings.config.reward, project.rewards
        self._criteria: dict[str, Criterion] = {}

    def criteria(self, entry: Entry) -> list[Criterion]:
        """In the order in which they run: preconditions first, and last those that are only logged."""
        names = dict.fromkeys([*entry.rewards, *filter(None, [self._config.name])])
        for name in names.keys() - self._criteria.keys():
            self._criteria[name] = self._criterion(name)
        criteria = [self._criteria[name] for name in names]
        return sorted(criteria, key=lambda criterion: (not criterion.function.precondition, criterion.only_logged))

    def total(self, scores: Mapping[str, float]) -> float:
        return math.fsum(self._criteria[name].weight * score for name, score in scores.items())

    def deciders(self, scores: Mapping[str, float]) -> tuple[str, ...]:
        """The marked rewards, if there are any. Otherwise those that add to the total, penalties aside."""
        criteria = [self._criteria[name] for name in scores]
        if marked := tuple(criterion.name for criterion in criteria if criterion.decides_pass):
            return marked
        counted = [criterion for criterion in criteria if criterion.weight > 0 and criterion.decides_pass is None]
        gains = [criterion for criterion in counted if not criterion.is_penalty(scores[criterion.name])]
        return tuple(criterion.name for criterion in gains or counted)

    def _criterion(self, name: str) -> Criterion:
        function = self._rewards.defined.get(name, FunctionInfo())
        marked = function.decides_pass
        if self._config.pass_on:  # the config's list replaces the decorators' choice
            marked = True if name in self._config.pass_on else None if marked else marked
        weight = self._config.weights.get(name, function.weight)
        return Criterion(name, function, weight, marked, is_penalty(name, self._rewards.sources))
