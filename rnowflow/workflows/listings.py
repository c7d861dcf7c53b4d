"""Lists the saved evals and the installed plugins."""

import logging
from dataclasses import dataclass
from typing import Any

from rnowflow.errors import Refused
from rnowflow.registry import registry
from rnowflow.utils.home import known_evals

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ListedEval:
    """A saved eval, with its main score."""

    id: str
    created: str
    model: str
    entries: int
    score: dict[str, Any]
    """The measure, its value, and the counts of episodes that belong beside it."""


@dataclass(frozen=True)
class InstalledPart:
    """An algorithm, engine or other part, with the package and module that provide it."""

    kind: str
    name: str
    package: str
    module: str


def list_evals() -> list[ListedEval]:
    """Return the saved evals, oldest first. A damaged one is skipped with a warning."""
    from rnowflow.evaluation.results import headline
    from rnowflow.evaluation.saved import SavedEval

    evals = []
    for name in known_evals():
        try:
            saved = SavedEval.find(name)
            result = saved.result
        except Refused as refusal:
            log.warning("%s", refusal)
            continue
        evals.append(
            ListedEval(name, saved.record["created"], result["model"], result["entries"], headline(result))
        )
    return sorted(evals, key=lambda listed: listed.created)


def list_parts() -> list[InstalledPart]:
    return [
        InstalledPart(kind, name, offer.package, offer.module)
        for kind, offers in registry().offers.items()
        for name, offer in sorted(offers.items())
    ]
