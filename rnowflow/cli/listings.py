"""`evals` and `plugins`."""

import logging

from rnowflow.cli import terminal
from rnowflow.errors import Refused
from rnowflow.registry import registry
from rnowflow.utils.home import known_evals

log = logging.getLogger(__name__)


def evals(as_json: bool) -> int:
    from rnowflow.evaluation.results import headline
    from rnowflow.evaluation.saved import SavedEval

    rows = []
    for name in known_evals():
        try:
            saved = SavedEval.find(name)
            result = saved.result
        except Refused as refusal:
            log.warning("%s", refusal)
            continue
        score = headline(result)
        if not as_json:
            score = {"measure": score["measure"], "value": score["value"], "episodes": score["note"] or None}
        rows.append(
            (
                saved.record["created"],
                {"id": name, "entries": result["entries"], **score, "model": result["model"]},
            )
        )
    rows.sort(key=lambda row: row[0])
    return terminal.say_rows([row for _, row in rows], as_json, "No evals yet.")


def plugins(as_json: bool) -> int:
    parts = [
        {"kind": kind, "name": name, "package": offer.package, "module": offer.module}
        for kind, offers in registry().offers.items()
        for name, offer in sorted(offers.items())
    ]
    return terminal.say_rows(parts, as_json, "No plugins are installed.")
