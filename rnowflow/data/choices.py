"""Reads the options of a multiple-choice question, and finds the one that its answer names."""

import random
import re
from collections.abc import Iterable
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from rnowflow.data.answers import marked_correct
from rnowflow.data.columns import BadRecord, Columns, Record, as_text, is_empty, normalize_name, parse_cell
from rnowflow.errors import Refused

CHOICE_LISTS = ("choices", "options", "endings", "answer_choices", "answer_options", "candidates", "alternatives")
_OPTION_COLUMN = re.compile(r"(?:option|choice|answer|ans|ending|sol|opt?)_?(?:[a-j]|\d\d?)|[a-j]")
_DISTRACTOR_COLUMN = re.compile(r"(?:distractors?|(?:incorrect|wrong)_answers?)_?\d*")
_CORRECT_COLUMNS = ("best_answer", "correct_answer", "answer")
_INDEX_COLUMNS = ("label", "correct", "correct_answer", "correct_option", "answer_index", "answer_idx")
_LABEL = re.compile(r"\s*\(?([A-Za-z])\s?[.):]\s*")
_ANSWER_TYPES = {
    "text": "the option itself",
    "letter": "its letter",
    "index0": "its index counted from 0",
    "index1": "its index counted from 1",
}


@dataclass(frozen=True)
class Choices:
    """The options of one question. They are shown under the letters A, B, C and so on."""

    texts: list[str]
    labels: list[str] | None = None
    """The source's labels for the options, if it has any."""

    def __post_init__(self) -> None:
        if not 2 <= len(self.texts) <= len(ascii_uppercase):
            raise BadRecord("a question needs from 2 to 26 choices", "correct them, or name them with --choices")

    def __str__(self) -> str:
        lines = (f"{letter}. {text}" for letter, text in zip(ascii_uppercase, self.texts, strict=False))
        return "\n".join(lines) + "\n\nAnswer with the letter of the correct choice."

    def readings(self, answer: Any) -> dict[str, int]:
        """Return the option that `answer` names under each answer type that fits it."""
        text = as_text(answer, "the answer").strip()
        if self.labels and text in self.labels:
            return {"label": self.labels.index(text)}
        options = [option.strip().casefold() for option in self.texts]
        indices = {"text": options.index(text.casefold())} if text.casefold() in options else {}
        if text in (exact := [option.strip() for option in self.texts]):
            indices["text"] = exact.index(text)
        if letter := re.fullmatch(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", text, re.DOTALL):
            index = ascii_uppercase.index(letter[1].upper())
            if not letter[2] or [letter[2].casefold()] == options[index : index + 1]:
                indices["letter"] = index
        if re.fullmatch(r"[0-9]{1,2}", text):
            indices |= {"index0": int(text), "index1": int(text) - 1}
        return {kind: index for kind, index in indices.items() if 0 <= index < len(options)}


def take_choices(record: Record, columns: Columns) -> Choices | str | None:
    """Take the record's options. If they are listed in a single string, return that string."""
    names = [record.resolve(name) for name in columns.choices] or record.find(CHOICE_LISTS)[:1]
    if not names and any(not isinstance(record.values[name], bool) for name in record.find(_INDEX_COLUMNS)):
        lists = {name: parse_cell(record.values[name]) for name in record.find(["answers"])}
        names = [name for name, value in lists.items() if isinstance(value, list) and len(value) > 1]
    if len(names) == 1:
        return read_choices(record.take(names[0], "choices"), names[0])
    if not names:
        names = sorted(record.matching(_OPTION_COLUMN), key=lambda name: (len(name), normalize_name(name)))
        is_lettered = list(map(normalize_name, names[:3])) == ["a", "b", "c"] or names == ["A", "B"]
        if len(names) < 2 or (len(names[0].strip()) == 1 and not is_lettered):
            return None
    values = {name: record.take(name, "choices") for name in names}
    filled = [name for name in names if not is_empty(values[name])]
    texts = [as_text(values[name], name) for name in filled]
    letters = [name.strip()[-1].upper() for name in filled]
    if len(set(letters)) == len(letters) and set(letters) <= set("ABCDEFGHIJ"):
        return Choices(texts, letters)
    numbers = [int(match[0]) for name in filled if (match := re.search(r"\d+$", name))]
    skips_a_number = not columns.choices and numbers and numbers[-1] - min(numbers[0], 1) >= len(numbers)
    if skips_a_number or filled != names[: len(filled)]:
        cause = "a choice before the last is empty, so the others would move up"
        raise BadRecord(cause, "fill it in, or remove the row")
    return Choices(texts)


def take_distractors(record: Record, columns: Columns, question: str) -> tuple[Choices, str] | None:
    """Shuffle the correct answer among distractors, seeded by the question. Return the options and its letter."""
    correct_columns = [record.resolve(columns.answer)] if columns.answer else record.find(_CORRECT_COLUMNS)
    if correct_columns and (distractor_columns := record.matching(_DISTRACTOR_COLUMN)):
        texts = [as_text(record.take(correct_columns[0], "answer"), correct_columns[0]).strip()]
        for name in distractor_columns:
            value = parse_cell(record.take(name, "choices"))
            texts += [as_text(item, name).strip() for item in (value if isinstance(value, list) else [value])]
    elif columns.answer or not (texts := _take_flagged_answers(record)):
        return None
    shuffled = random.Random(question).sample(texts, len(texts))
    return Choices(shuffled), ascii_uppercase[shuffled.index(texts[0])]


def _take_flagged_answers(record: Record) -> list[str]:
    """Take `answers` if it flags some as wrong, and return their texts with the right one first."""
    for name in record.find(["answers"]):
        items = parse_cell(record.values[name])
        flags = list(map(marked_correct, items)) if isinstance(items, list) else []
        if False not in flags or None in flags:
            continue
        if flags.count(True) != 1:
            fix = f"flag one, or add --answer {name} to hide the choices and accept any right one"
            raise BadRecord(f"`{name}` flags {flags.count(True)} choices as correct", fix)
        record.take(name, "choices")
        ranked = sorted(items, key=lambda item: not marked_correct(item))
        return [as_text(item.get("text", item.get("answer")), name).strip() for item in ranked]
    return []


def read_choices(value: Any, column: str) -> Choices | str:
    """Read a cell that lists options, in any of the layouts that public data sets use."""
    value, labels = parse_cell(value), None
    if isinstance(value, dict):
        if isinstance(value.get("text"), list):  # ARC
            labels, value = value.get("label"), value["text"]
        elif isinstance(value.get("choices"), list):  # TruthfulQA, whose labels are scores
            value = value["choices"]
        elif all(score in (0, 1) for score in value.values()) and any(len(str(key)) > 1 for key in value):
            value = list(value)  # BIG-bench
        else:
            labels, value = list(value), list(value.values())
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        labels = [item.get("label", item.get("key", item.get("id"))) for item in value]
        value = [item.get("text", item.get("value", item.get("content"))) for item in value]
    if not isinstance(value, list):
        return as_text(value, column)
    texts = [as_text(item, column) for item in value]
    prefixes = [match[1].upper() if (match := _LABEL.match(text)) else "" for text in texts]
    if prefixes == list(ascii_uppercase[: len(texts)]):
        texts = [_LABEL.sub("", text, count=1) for text in texts]
    return Choices(
        texts, list(map(str, labels)) if isinstance(labels, list) and len(labels) == len(texts) else None
    )


def infer_answer_type(readings: Iterable[dict[str, int]]) -> str:
    """Find the one answer type that fits every question. An index of 0, for example, rules out counting from 1."""
    possible, seen = set(_ANSWER_TYPES), []
    for reading in readings:
        if possible & reading.keys():
            possible &= reading.keys()
            seen += [reading] if reading not in seen else []
        if len(possible) == 1:
            break
    kinds = [kind for kind in _ANSWER_TYPES if kind in possible]
    if all(len({reading[kind] for kind in kinds}) == 1 for reading in seen):
        return kinds[0]
    flags = ", or ".join(f"--answer-type {kind} if it is {_ANSWER_TYPES[kind]}" for kind in kinds)
    raise Refused("the answers can name a choice in more than one way", f"add {flags}")
