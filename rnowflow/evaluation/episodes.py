"""The episodes of an eval, as they are stored beside its score."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rnowflow.errors import Refused
from rnowflow.rollouts.records import outcome_of, storable
from rnowflow.runs import atomic
from rnowflow.types import Entry, Episode
from rnowflow.utils.redaction import redact
from rnowflow.utils.textfiles import display_path

Record = dict[str, Any]

OUTCOMES = ("failed", "lost", "wrong", "passed", "unscored")
"""In the order in which they are shown. An episode of a row without rewards is unscored."""


def record_of(
    episode: Episode,
    key: str,
    entry: Entry,
    sample: int,
    temperature: float,
    threshold: float = 1.0,
    for_all: Sequence[str] = (),
) -> Record:
    """`for_all` names the rewards that every row has besides its own."""
    return {
        "key": key,
        "entry": entry.index,
        "line": entry.line,
        "sample": sample,
        "temperature": temperature,
        **grade_of(episode, [*entry.rewards, *for_all], threshold),
        "ended": episode.ended,
        "tokens": episode.length,
        "calls": redact([vars(call) for call in episode.calls]),
        "prompt_messages": len(entry.messages),
        "messages": redact(storable(episode.messages)),
    }


def grade_of(episode: Episode, reward_names: Sequence[str], threshold: float) -> Record:
    """The part of an episode's record that its rewards decide."""
    if episode.error is not None:
        outcome = "lost"
    elif episode.failure:
        outcome = "failed"
    else:
        outcome = "passed" if episode.passes(threshold) else "wrong" if episode.scores else "unscored"
    return outcome_of(episode) | {
        "outcome": outcome,
        "passed": outcome == "passed",
        "total": episode.reward if episode.error is None else None,
        "rewards": episode.scores,
        "reward_names": list(reward_names),
    }


def write_episodes(file: Path, records: Iterable[Record]) -> None:
    atomic.write_lines(file, (json.dumps(record) + "\n" for record in records))


def read_episodes(file: Path) -> list[Record]:
    records = []
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                records.append(record := json.loads(line))
                OUTCOMES.index(record["outcome"])
            except (ValueError, KeyError, TypeError) as error:
                raise Refused(
                    "is not an episode", "restore the file from a backup", display_path(file), number
                ) from error
    return records
