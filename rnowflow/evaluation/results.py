"""A result's entries: how they are told apart, summed up, and paired with another result's."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from rnowflow.evaluation.intervals import Interval, interval, is_rate, paired_interval
from rnowflow.runs.journal import key_of
from rnowflow.types import Entry
from rnowflow.utils.redaction import conceal, redact

Result = dict[str, Any]
PerEntry = Mapping[str, Mapping[str, float]]

HEADLINES = ("pass@1", "reward/mean", "loss", "teacher/kl")
"""A held-out result holds some of these, depending on what is trained."""

MAX_LOST_SHARE = 0.05
"""An eval that loses more of its episodes than this to outages gives no score."""


@dataclass(frozen=True)
class Evaluation:
    """A result, and a record of every episode behind it."""

    result: Result
    episodes: list[dict[str, Any]]


def keyed(entries: Iterable[Entry]) -> Iterator[tuple[str, Entry]]:
    """A key depends on what an entry says and not on its place, so it pairs the rows of different files."""
    seen: Counter[str] = Counter()
    for entry in entries:
        content = key_of(conceal(asdict(replace(entry, index=0, line=0))))[:16]
        seen[content] += 1
        yield (content if seen[content] == 1 else f"{content}-{seen[content]}"), entry


def summarise(per_entry: PerEntry) -> Result:
    columns = {name: [row[name] for row in per_entry.values() if name in row] for name in _measures_of(per_entry)}
    return {name: fmean(values) for name, values in columns.items()} | {
        "intervals": {name: interval(name, values) for name, values in columns.items()},
        "per_entry": dict(per_entry),
    }


def measures(result: Result) -> dict[str, float]:
    return {name: result[name] for name in (*result.get("intervals", ()), *HEADLINES) if name in result}


def has_score(result: Result) -> bool:
    return "no_score" not in result


def without_score(counts: Result, first_outage: str) -> Result:
    """The result of an eval that lost too many episodes. It has their counts, and no measures."""
    lost, played = counts["errors"], counts.get("episodes", counts["entries"])
    reason = (
        f"There is no score, since {lost:,} of {played:,} episodes were lost to outages, which is over "
        f"{MAX_LOST_SHARE:.0%}. The first: {redact(first_outage)}"
    )
    return summarise({}) | counts | {"no_score": reason, "samples": []}


def headline(result: Result) -> dict[str, Any]:
    """A result's main measure, with the counts that must be shown beside it."""
    measure = "loss" if "loss" in result else next(iter(measures(result)), None)
    return {
        "measure": measure,
        "value": measure and result[measure],
        "episodes": result.get("episodes", result["entries"]),
        "failed": result.get("failed"),
        "errors": result["errors"],
        "note": caveat(result),
    }


def caveat(result: Result) -> str:
    """What must be shown beside a score, such as how many episodes failed. It is empty if there is nothing."""
    if "entries" not in result:
        return ""
    text = count_episodes(result.get("failed"), result["errors"], result.get("episodes") or result["entries"])
    if not has_score(result):
        return f"no score: {text}"
    parts = [text] if text else []
    if result["entries"] < (planned := result.get("planned_entries", 0)):
        parts.append(f"stopped after {result['entries']:,} of {planned:,} entries")
    if leaked := result.get("also_trained_on"):
        parts.append(f"{leaked:,} of the prompts are also training rows")
    return ", ".join(parts)


def count_episodes(failed: int | None, left_out: int, total: int) -> str:
    """`failed` is None where an earlier release left failed episodes out along with the lost ones."""
    if failed is None:
        return f"{left_out:,} of {total:,} left out, failed ones too, so it may be too high" if left_out else ""
    parts = [f"{count:,} {what}" for count, what in ((failed, "failed"), (left_out, "left out")) if count]
    return f"{' and '.join(parts)} of {total:,}" if parts else ""


@dataclass(frozen=True)
class Difference:
    """Over the entries that both results could score."""

    a: float
    b: float
    difference: float
    interval: Interval | None
    entries: int
    verdict: str
    """B is better or worse than A, or the difference is noise."""


def compare(a: PerEntry, b: PerEntry) -> dict[str, Difference]:
    differences = {}
    for name in _measures_of(a):
        if keys := [key for key in a if name in a[key] and name in b.get(key, ())]:
            before, after = ([side[key][name] for key in keys] for side in (a, b))
            bounds, verdict = paired_interval(before, after), "noise"
            if bounds and not bounds[0] <= 0 <= bounds[1]:
                lower_is_better = name.startswith(("loss", "teacher/kl"))
                verdict = "better" if (bounds[0] > 0) != lower_is_better else "worse"
            if bounds and is_rate(name):
                bounds = max(bounds[0], -1), min(bounds[1], 1)
            change = fmean(after) - fmean(before)
            differences[name] = Difference(fmean(before), fmean(after), change, bounds, len(keys), verdict)
    return differences


def _measures_of(per_entry: PerEntry) -> list[str]:
    names = dict.fromkeys(name for row in per_entry.values() for name in row)
    return sorted(names, key=lambda name: name.startswith("reward") + name.startswith("rewards/"))
