"""`compare`."""

import logging
from dataclasses import asdict
from typing import Any

from rnowflow.cli import terminal
from rnowflow.errors import Refused
from rnowflow.evaluation.comparison import on_equal_terms
from rnowflow.evaluation.lookup import find_score
from rnowflow.evaluation.provenance import differences
from rnowflow.evaluation.results import Difference, Result, caveat, compare, headline

log = logging.getLogger(__name__)


def compare_results(name_a: str, name_b: str, as_json: bool) -> int:
    first, second = find_score(name_a), find_score(name_b)
    if first.label == second.label:
        raise Refused(
            f"both name the same result: {first.label}", "score the latest weights first: rnowflow eval -m RUN"
        )
    a, b = on_equal_terms(first, second)
    if not (measures := compare(a["per_entry"], b["per_entry"])):
        cause = f"{name_a} and {name_b} have no entry and measure in common"
        raise Refused(cause, "score both on the same rows: rnowflow eval --eval-id ID --model OTHER")
    sizes = len(first.result["per_entry"]), len(second.result["per_entry"])
    if (shared := len(a["per_entry"].keys() & b["per_entry"].keys())) < max(sizes):
        log.warning(
            "A has %d scored entries and B has %d. Only the %d that both have are compared.", *sizes, shared
        )
    if a.get("temperatures") != b.get("temperatures"):
        log.warning(
            "They differ in their temperatures: %s in A, %s in B.", a.get("temperatures"), b.get("temperatures")
        )
    sampling = differences(first.result, second.result).get("sampling")

    if as_json:
        terminal.say_json(
            {
                "a": first.label,
                "b": second.label,
                "entries": shared,
                "measures": {name: asdict(difference) for name, difference in measures.items()},
                "sides": {"a": _facts(a), "b": _facts(b)},
                "sampling": sampling,
            }
        )
        return 0
    terminal.say(f"A: {first.label}{_about(a)}\nB: {second.label}{_about(b)}\n")
    rows = [
        [name, f"{row.a:.3f}", f"{row.b:.3f}", f"{row.difference:+.3f}", _bounds(row), row.verdict]
        for name, row in measures.items()
    ]
    terminal.say_table([["", "A", "B", "B - A", "95% interval", ""], *rows])
    terminal.say(f"\n{_in_words(*next(iter(measures.items())))}")
    if sampling:
        terminal.say(f"That compares settings as well as models, since {sampling}.")
    return 0


def _facts(result: Result) -> dict[str, Any]:
    counts = {key: value for key, value in headline(result).items() if key not in ("measure", "value")}
    return counts | {"rescored": "rescored" in result, "base_model": result["provenance"].get("base_model")}


def _about(result: Result) -> str:
    """The lines under a side's label."""
    lines = []
    if (base := result["provenance"].get("base_model")) and (version := base["revision"] or base["fingerprint"]):
        lines.append(f"base model {base['name']} ({version[:12]})")
    if counts := caveat(result):
        lines.append(counts)
    if "rescored" in result:
        lines.append("its stored replies were scored again, with the present rewards")
    return "".join(f"\n   {line}" for line in lines)


def _bounds(difference: Difference) -> str:
    return f"{difference.interval[0]:+.3f} to {difference.interval[1]:+.3f}" if difference.interval else "-"


def _in_words(name: str, difference: Difference) -> str:
    on = f"in {name} on {difference.entries:,} entries"
    if difference.verdict != "noise":
        return f"B is {difference.verdict} than A {on}, by more than chance explains."
    if difference.difference == 0:
        return f"A and B score the same {on}."
    return f"The difference {on} is noise: chance alone could give it. More entries would narrow the interval."
