"""Turns records into a project's rows, and sets some aside."""

import json
import math
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from heapq import nsmallest
from pathlib import Path
from typing import Any, TextIO

from rnowflow.data.shapes import BadRecord, Columns, Sample, folded, read_sample, read_text
from rnowflow.data.sources import Source
from rnowflow.errors import Problems, Refused
from rnowflow.project.entries import EntryRules
from rnowflow.project.splits import prompt_key
from rnowflow.types import Message

_USUAL_SHARE, _USUAL_MOST = 0.1, 500
_OURS = ("rewards", "variables", "docker", "docker_env")


@dataclass(frozen=True)
class Target:
    folder: Path
    dataset_type: str
    rewards: Sequence[str] = ()
    system: str | None = None
    train_file: str = "train.jsonl"
    eval_file: str | None = "eval.jsonl"
    """None if the project would not read one."""

    @property
    def rules(self) -> EntryRules:
        """Whether the rewards and tools that a row names exist is for `check` to find."""
        return EntryRules(None, False, None, folder=self.folder, dataset_type=self.dataset_type)


@dataclass
class Converted:
    """The rows are in `spool`, a line each. Only a key of each is held in memory."""

    spool: TextIO
    keys: "array[int]" = field(default_factory=lambda: array("Q"))
    shapes: Counter[str] = field(default_factory=Counter)
    unanswered: int = 0
    dropped_columns: set[str] = field(default_factory=set)

    def fill(self, source: Source, columns: Columns, target: Target, problems: Problems) -> Iterator[None]:
        """Yields after each record."""
        rules, is_text = target.rules, target.dataset_type == "midtrain"
        for line, record in source.records(
            lambda names: columns.choose(names, text=is_text)[0] is not None, problems
        ):
            try:
                row = self._row(record, columns, target)
                faults = list(rules.faults(row))
            except BadRecord as fault:
                faults = [(fault.args[0], fault.args[1])]
            for cause, fix in faults[:1]:
                problems.add(cause, fix, source.name, line)
            if not faults:
                self.spool.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")
                self.keys.append(prompt_key(row.get("messages", ()), row.get("text")))
            yield

    def held_out_below(self, wanted: float | None) -> int:
        """Rows are split by their keys, which are as good as random and keep a prompt's repeats on one side."""
        if wanted is None:
            wanted = min(round(_USUAL_SHARE * len(self.keys)), _USUAL_MOST)
        if not math.isfinite(wanted):
            raise Refused("--held-out is not a finite number", "give a share below 1, or a count")
        count = max(1, round(wanted * len(self.keys))) if 0 < wanted < 1 else int(wanted)
        bound = max(nsmallest(count, self.keys), default=-1) + 1
        if bound > max(self.keys):
            raise Refused(
                f"holding out {count:,} of {len(self.keys):,} rows leaves no prompt to train on",
                "lower --held-out",
            )
        return bound

    def lines(self, bound: int, *, held_out: bool) -> Iterator[str]:
        self.spool.seek(0)
        return (line for line, key in zip(self.spool, self.keys, strict=True) if (key < bound) == held_out)

    def _row(self, record: Any, columns: Columns, target: Target) -> dict[str, Any]:
        if not isinstance(record, dict):
            raise BadRecord("the record is not an object", 'write it as {"question": ..., "answer": ...}')
        if target.dataset_type == "midtrain":
            text = read_text(record, columns)
            self.shapes["text"] += 1
            return {"text": text}
        sample = read_sample(record, columns)
        messages = sample.messages
        if target.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": target.system}, *messages]
        if target.dataset_type == "sft":
            row = _taught(messages, sample)
            self.dropped_columns.update(sample.rest)
        else:
            row = self._asked(messages, sample, target)
        self.shapes[sample.shape] += 1
        return row | ({"tools": sample.tools} if sample.tools is not None else {})

    def _asked(self, messages: list[Message], sample: Sample, target: Target) -> dict[str, Any]:
        """Other columns become metadata. A record that is already one of our rows keeps its own fields."""
        rest = {name: value for name, value in sample.rest.items() if not _holds_bytes(value)}
        self.dropped_columns |= sample.rest.keys() - rest.keys()
        own = {folded(name): rest.pop(name) for name in list(rest) if folded(name) in _OURS}
        metadata = rest.pop("metadata") if isinstance(rest.get("metadata"), dict) else {}
        metadata = rest | metadata | ({} if sample.answer is None else {"answer": sample.answer})
        self.unanswered += "answer" not in metadata
        with suppress(LookupError, TypeError):  # what is not a list of schemas is judged as it stands
            sample.tools = [one["function"]["name"] for one in sample.tools]
        return (
            {"messages": messages}
            | ({"rewards": list(target.rewards)} if target.rewards else {})
            | {"metadata": metadata}
            | own
        )


def _taught(messages: list[Message], sample: Sample) -> dict[str, Any]:
    if not sample.reply and not any(one["role"] == "assistant" for one in messages):
        raise BadRecord("the row has no answer", "fill it in, or name its column with --answer")
    return {"messages": [*messages, *sample.reply]}


def _holds_bytes(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, bytes) or any(map(_holds_bytes, inner))
