"""How an entry's rewards combine: their order, their weights, and which of them decide a pass."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache

from rnowflow.project.load import Project
from rnowflow.project.penalties import is_penalty
from rnowflow.types import Entry
from rnowflow.usercode.client import FunctionInfo

log = logging.getLogger(__name__)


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

    def is_penalty(self, scores: Collection[float]) -> bool:
        """Whether it is a pure penalty, in view of all the scores that it gave."""
        if max(scores) > 0:
            return False
        if self.penalty is not None:
            return self.penalty
        # -1 is how many graders say "wrong".
        return any(score > -1 and math.copysign(1, score) < 0 for score in scores)


class Rubric:
    """The criteria of a project's entries."""

    def __init__(self, project: Project) -> None:
        self._config, self._rewards = project.settings.config.reward, project.rewards
        self._criterion = cache(self._read_criterion)

    def criteria(self, entry: Entry) -> list[Criterion]:
        """In the order in which they run: preconditions first, and last those that are only logged."""
        names = dict.fromkeys([*entry.rewards, *filter(None, [self._config.name])])
        criteria = map(self._criterion, names)
        return sorted(criteria, key=lambda criterion: (not criterion.function.precondition, criterion.only_logged))

    def total(self, scores: Mapping[str, float]) -> float:
        return math.fsum(self._criterion(name).weight * score for name, score in scores.items())

    def penalties(self, episodes: Iterable[Mapping[str, float]]) -> dict[str, bool]:
        """Whether each reward is a pure penalty, given the scores of all episodes that are judged together.

        It lists only the rewards for which that matters: those that are unmarked, and count beside another.
        """
        given, in_question = defaultdict(list), set[str]()
        for scores in episodes:
            for name, score in scores.items():
                given[name].append(score)
            if not self._marked(scores) and len(counted := self._counted(scores)) > 1:
                in_question.update(counted)
        return {name: self._criterion(name).is_penalty(given[name]) for name in sorted(in_question)}

    def warn_of_guesses(self, penalties: Mapping[str, bool]) -> None:
        """Name each reward that is taken for a penalty on its scores alone."""
        for name, taken in penalties.items():
            if taken and self._criterion(name).penalty is None:
                log.warning(
                    "The reward %s never scored above 0, so it is taken for a penalty and has no say in a pass. "
                    "If it grades the answer, mark it with decides_pass=True; if not, with decides_pass=False.",
                    name,
                )

    def deciders(
        self, scores: Mapping[str, float], penalties: Mapping[str, bool] | None = None
    ) -> tuple[str, ...]:
        """The marked rewards, if there are any. Otherwise those that add to the total, penalties aside.

        Without `penalties`, they are told from this episode alone.
        """
        if unmet := [name for name in scores if scores[name] == 0 and self._criterion(name).function.precondition]:
            return (unmet[0],)
        if marked := self._marked(scores):
            return marked
        penalties = self.penalties([scores]) if penalties is None else penalties
        counted = self._counted(scores)
        return tuple(name for name in counted if not penalties.get(name)) or counted

    def _marked(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in names if self._criterion(name).decides_pass)

    def _counted(self, names: Iterable[str]) -> tuple[str, ...]:
        criteria = map(self._criterion, names)
        return tuple(
            criterion.name for criterion in criteria if criterion.weight > 0 and criterion.decides_pass is None
        )

    def _read_criterion(self, name: str) -> Criterion:
        function = self._rewards.defined.get(name, FunctionInfo())
        marked = function.decides_pass
        if self._config.pass_on:  # the config's list replaces the decorators' choice
            marked = True if name in self._config.pass_on else None if marked else marked
        weight = self._config.weights.get(name, function.weight)
        return Criterion(name, function, weight, marked, is_penalty(name, self._rewards.sources))
