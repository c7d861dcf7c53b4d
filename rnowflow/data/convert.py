"""Turns records into a project's rows, and holds some of them out."""

import json
import math
import re
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, TextIO

from rnowflow.data import answers
from rnowflow.data.choices import infer_answer_type
from rnowflow.data.columns import BadRecord, Columns, Record, folded
from rnowflow.data.conversations import as_context
from rnowflow.data.images import place_images
from rnowflow.data.leftovers import check_left_out_choices, check_left_out_text, check_messages_show_all
from rnowflow.data.shapes import Sample, read_prompt, read_sample, read_text
from rnowflow.data.sources import Records, Source
from rnowflow.errors import Problems, Refused
from rnowflow.project.entries import EntryRules, is_taught
from rnowflow.project.rows import MAX_ROW_CHARACTERS
from rnowflow.project.splits import choose_held_out, prompt_key
from rnowflow.runs.atomic import naming
from rnowflow.sdk import text_of

_USUAL_SHARE, _USUAL_MOST = 0.1, 500
_ROW_FIELDS = ("rewards", "variables", "docker", "docker_env")
_COMPARING_REWARDS = frozenset({"exact_match", "math"})
_MAX_GOLD_WORDS = 12
_LATEX = re.compile(r"\\(?:[dt]?frac|sqrt|pi|text|math\w+|times|cdot|circ|infty|left|begin|pm)(?![a-z])|\^\{")
_ASKS_FOR_WORKING = re.compile(r"\\boxed|####|<answer>|\bAnswer: ?\$|step.by.step", re.IGNORECASE)


@dataclass(frozen=True)
class Target:
    """The project that the rows are for."""

    folder: Path
    dataset_type: str
    rewards: Sequence[str] | None = ()
    """What each row names. None leaves the choice between exact_match and math to the data."""
    system: str | None = None
    train_file: str = "train.jsonl"
    eval_file: str | None = "eval.jsonl"
    """None if the project would not read one."""
    configured_reward: str | None = None
    """The built-in reward that the project's config adds to every row, if it reads `metadata.answer`."""
    image_folder: Path | None = None

    @property
    def rules(self) -> EntryRules:
        """Whether the rewards and tools that a row names exist is for `check` to find."""
        return EntryRules(None, False, None, folder=self.folder, dataset_type=self.dataset_type)


@dataclass
class Converted:
    """The rows so far and what was noticed about them. Rows wait in `spool`, and only their keys are in memory."""

    spool: TextIO
    columns: Columns
    target: Target
    problems: Problems = field(default_factory=Problems)
    keys: "array[int]" = field(default_factory=lambda: array("Q"))
    exact_keys: "array[int]" = field(default_factory=lambda: array("Q"))
    """These count the system message too, for data in which every user turn is the same."""
    gold_keys: "array[int]" = field(default_factory=lambda: array("q"))
    shapes: Counter[str] = field(default_factory=Counter)
    roles: dict[str, str] = field(default_factory=dict)
    """What became of each column."""
    rejected: int = 0
    unanswered: int = 0
    with_several_golds: int = 0
    needs_math: bool = False

    @property
    def rewards(self) -> list[str]:
        if self.target.rewards is None:
            return ["math" if self.needs_math else "exact_match"]
        return list(self.target.rewards)

    def fill(self, source: Source) -> Iterator[None]:
        """Convert the source's records, and yield after each."""
        rules = self.target.rules
        answer_type = cache(lambda: self.columns.answer_type or infer_answer_type(self._readings(source)))
        for line, values in self._records(source, self.problems):
            try:
                record = Record(values, self.columns)
                self.roles |= {name: "" for name in record.values if name not in self.roles}
                if row := self._row(record, source, answer_type):
                    for cause, fix in rules.faults(row):
                        raise BadRecord(cause, fix)
                    self._add(row)
                self.roles |= record.roles
            except BadRecord as fault:
                self.problems.add(fault.args[0], fault.args[1], source.name, line)
            yield

    def check_prompts_decide_golds(self) -> None:
        """Refuse rows that mostly share prompts but not golds, since the question must be elsewhere."""
        others = [name for name, role in self.roles.items() if role == "metadata" and name != "metadata"]
        if self.columns.prompt or not others or (self.target.folder / "tools.py").exists():
            return
        prompts, pairs = len(set(self.exact_keys)), len(set(zip(self.exact_keys, self.gold_keys, strict=True)))
        if pairs > 2 * prompts and pairs > len(self.keys) / 4:
            raise Refused(
                "rows with the same prompt have different answers, so the prompts may lack something",
                f"name every column of the prompt with --prompt; there are: {', '.join(self.roles)[:300]}",
            )

    def held_out_keys(self, wanted: float | None) -> set[int]:
        """Choose by the keys' own order, which is as good as random and doesn't depend on the rows' order."""
        if wanted is not None and not math.isfinite(wanted):
            raise Refused("--held-out is not a finite number", "give a share below 1, or a count")
        share = min(round(_USUAL_SHARE * len(self.keys)), _USUAL_MOST) if wanted is None else wanted
        count = max(1, round(share * len(self.keys))) if 0 < share < 1 else int(share)
        if min(self.keys) == max(self.keys):
            self.keys = self.exact_keys
        chosen = choose_held_out(self.keys, sorted(self.keys), count) if count else set()
        if wanted and (count >= len(self.keys) or not chosen):
            cause = f"holding out {count:,} of {len(self.keys):,} rows leaves no prompt to train on"
            raise Refused(cause, "lower --held-out")
        return chosen

    def rows(self, is_wanted: Callable[[int, int], bool]) -> Iterator[dict[str, Any]]:
        """Yield the rows whose position and key are wanted."""
        with naming(tempfile.gettempdir()):
            self.spool.seek(0)
        named = {"rewards": self.rewards} if self.rewards else {}
        for position, (line, key) in enumerate(zip(self.spool, self.keys, strict=True)):
            if is_wanted(position, key):
                row = json.loads(line)
                yield {"messages": row["messages"]} | named | row if named else row

    def _records(self, source: Source, problems: Problems) -> Records:
        text = self.target.dataset_type == "midtrain"
        return source.records(lambda names: self.columns.is_header(names, text=text), problems, text=text)

    def _readings(self, source: Source) -> Iterator[dict[str, int]]:
        """Read the source again, and yield the choices that each answer could name."""
        for _, values in self._records(replace(source, limit=None), Problems()):
            with suppress(BadRecord):
                record = Record(values, self.columns)
                choices = read_prompt(record, self.columns).choices
                if choices and (column := answers.gold_column(record, self.columns, has_reply=False)):
                    value = record.values[column]
                    yield choices.readings(value[0] if isinstance(value, list) and len(value) == 1 else value)

    def _add(self, row: dict[str, Any]) -> None:
        line = json.dumps(row, ensure_ascii=False, default=str)
        if len(line) > MAX_ROW_CHARACTERS - 1000:
            raise BadRecord(f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters", "shorten it")
        with naming(tempfile.gettempdir()):
            self.spool.write(line + "\n")
        messages = row.get("messages", ())
        self.keys.append(prompt_key(messages, row.get("text")))
        self.gold_keys.append(hash(str(row.get("metadata", {}).get("answer"))))
        has_system = messages and messages[0]["role"] in ("system", "developer")
        self.exact_keys.append(prompt_key(messages, with_system=True) if has_system else self.keys[-1])

    def _row(self, record: Record, source: Source, answer_type: Callable[[], str]) -> dict[str, Any] | None:
        """Return the record as a row, or None if it is marked as a bad example."""
        columns, target = self.columns, self.target
        if target.dataset_type == "midtrain":
            self.shapes["text"] += 1
            text = read_text(record, columns)
            is_rejected = bool(columns.keep_if) and answers.is_rejected(record, columns)
            self.rejected += is_rejected
            return None if is_rejected else {"text": text}
        teach = target.dataset_type == "sft"
        sample = read_sample(record, columns, teach=teach, answer_type=answer_type)
        if (columns.keep_if or teach or _is_gold_a_reply(record)) and answers.is_rejected(record, columns):
            self.rejected += 1
            return None
        filters = [folded(name) for name, role in record.roles.items() if role == "filter"]
        if teach and not columns.keep_if and any(name in answers.REPLY_VERDICTS for name in filters):
            sample.prompt = as_context(sample.prompt)  # a label vouches for the last reply only
        if target.system and sample.prompt[0]["role"] != "system":
            sample.prompt.insert(0, {"role": "system", "content": target.system})
        folders = (
            [target.image_folder] if target.image_folder else [source.path.parent, source.path, target.folder]
        )
        messages = place_images(record, [*sample.prompt, *sample.reply], [*folders, Path()], target.folder)
        sample.prompt, sample.reply = messages[: len(sample.prompt)], messages[len(sample.prompt) :]
        if teach and not any(map(is_taught, messages)):
            fix = f"fill it in, or name its column with --answer; there are: {', '.join(record.values)[:300]}"
            raise BadRecord("the row has no answer to teach", fix)
        if sample.is_whole:
            check_messages_show_all(record, sample)
        else:
            check_left_out_choices(record, sample)
            if not columns.prompt:
                check_left_out_text(record, sample)
        row = {"messages": messages} if teach else self._rewarded(record, sample)
        self.shapes[sample.shape] += 1
        self.with_several_golds += isinstance(sample.gold, list)
        return row | ({"tools": sample.tools} if sample.tools is not None else {})

    def _rewarded(self, record: Record, sample: Sample) -> dict[str, Any]:
        """Make other columns the metadata. A record that is already one of our rows keeps its own fields."""
        rest = {
            name: record.take(name, "metadata") for name, value in record.rest.items() if not _has_bytes(value)
        }
        fields = {folded(name): rest.pop(name) for name in list(rest) if folded(name) in _ROW_FIELDS}
        metadata = rest.pop("metadata") if isinstance(rest.get("metadata"), dict) else {}
        metadata = rest | metadata
        if sample.gold is not None and ("answer" in record.roles.values() or "answer" not in metadata):
            metadata["answer"] = sample.gold
        if sample.solution:
            metadata.setdefault("solution", sample.solution)
        rewards = fields.get("rewards", self.target.rewards)
        named = [*(rewards if isinstance(rewards, list | tuple) else ()), self.target.configured_reward]
        if rewards is None or any(name in _COMPARING_REWARDS for name in map(str, named)):
            metadata["answer"] = _comparable(
                metadata.get("answer"), any_text="math" not in named and bool(rewards)
            )
            asks_for_working = _ASKS_FOR_WORKING.search(text_of(sample.prompt[-1].get("content")))
            self.needs_math |= bool(sample.is_extracted or asks_for_working or _LATEX.search(str(sample.gold)))
        self.unanswered += "answer" not in metadata
        with suppress(LookupError, TypeError):  # what is not a list of schemas is judged as it stands
            sample.tools = [tool["function"]["name"] for tool in sample.tools]
        return {"messages": sample.prompt, "metadata": metadata} | fields


def _is_gold_a_reply(record: Record) -> bool:
    """Tell whether the gold is some model's reply, which a label may call wrong, and not a reference answer."""
    taken = [folded(name) for name, role in record.roles.items() if role == "answer"]
    return not taken or taken[0] in (*answers.REPLIES, "answer")


def _comparable(gold: Any, *, any_text: bool) -> Any:
    """Return the gold for a reward that compares it with the reply, or refuse one that no reply would equal."""
    other_rewards = "or choose a --reward that needs none, such as judge"
    if gold is None:
        raise BadRecord("the row has no answer to compare with", f"name its column with --answer, {other_rewards}")
    if isinstance(gold, dict):
        gold = answers.acceptable(gold, "answer")
    words = re.findall(r"(?<![\\\w{])[^\W\d_]{2,}", gold) if isinstance(gold, str) else []
    if len(words) > _MAX_GOLD_WORDS and not any_text:
        raise BadRecord(
            "the answer is a long text with no marked final answer, so no reply would equal it",
            f"name the column of the final answers with --answer, {other_rewards}",
        )
    return gold


def _has_bytes(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, bytes) or any(map(_has_bytes, inner))
