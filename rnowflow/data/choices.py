"""Multiple-choice questions: their options, and which of them an answer names."""

import ast
import random
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from rnowflow.data.columns import BadRecord, Columns, Record, as_text, folded, is_empty, parsed
from rnowflow.errors import Refused

CHOICE_LISTS = ("choices", "options", "endings", "answer_choices", "answer_options", "candidates", "alternatives")
_ONE_EACH = re.compile(r"(?:option|choice|answer|ending|sol|op)_?(?:[a-j]|\d\d?)|[a-j]")
_WRONG = re.compile(r"(?:distractors?|(?:incorrect|wrong)_answers?)_?\d*")
_RIGHT = ("best_answer", "correct_answer", "answer")
_LABEL = re.compile(r"\s*\(?([A-Za-z])\s?[.):]\s*")
_MEANINGS = {
    "text": "the option itself",
    "letter": "its letter",
    "index0": "its place counted from 0",
    "index1": "its place counted from 1",
}


@dataclass(frozen=True)
class Choices:
    """The options of one question. They are shown under the letters A, B, C and so on."""

    texts: list[str]
    labels: list[str] | None = None
    """The source's own names for them, if it has any."""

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
        found = {"text": options.index(text.casefold())} if text.casefold() in options else {}
        if letter := re.fullmatch(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", text, re.DOTALL):
            index = ascii_uppercase.index(letter[1].upper())
            if not letter[2] or [letter[2].casefold()] == options[index : index + 1]:
                found["letter"] = index
        if re.fullmatch(r"[0-9]{1,2}", text):
            found |= {"index0": int(text), "index1": int(text) - 1}
        return {kind: index for kind, index in found.items() if 0 <= index < len(options)}


def take_choices(record: Record, columns: Columns) -> Choices | str | None:
    """Take the record's options. A text that lists them is returned as it is."""
    names = [record.named(name) for name in columns.choices] or record.find(CHOICE_LISTS)[:1]
    if len(names) == 1:
        return read_choices(record.take(names[0], "choices"), names[0])
    if not names:
        names = sorted(record.matching(_ONE_EACH), key=lambda name: (len(name), folded(name)))
        if len(names) < 2 or (len(names[0].strip()) == 1 and list(map(folded, names[:3])) != ["a", "b", "c"]):
            return None
    texts = [as_text(record.take(name, "choices"), name) for name in names if not is_empty(record.values[name])]
    endings = [name.strip()[-1].upper() for name in names]
    is_labelled = len(texts) == len(set(endings)) and set(endings) <= set("ABCDEFGHIJ")
    return Choices(texts, endings if is_labelled else None)


def take_distractors(record: Record, columns: Columns, question: str) -> tuple[Choices, str] | None:
    """Shuffle a right answer among wrong ones, the same way every time. Return them and the right one's letter."""
    rights = [record.named(columns.answer)] if columns.answer else record.find(_RIGHT)
    if not (rights and (wrongs := record.matching(_WRONG))):
        return None
    texts = [as_text(record.take(rights[0], "answer"), rights[0]).strip()]
    for name in wrongs:
        value = parsed(record.take(name, "choices"))
        texts += [as_text(item, name).strip() for item in (value if isinstance(value, list) else [value])]
    shuffled = random.Random(question).sample(texts, len(texts))
    return Choices(shuffled), ascii_uppercase[shuffled.index(texts[0])]


def read_choices(value: Any, column: str) -> Choices | str:
    if isinstance(value := parsed(value), str):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            value = ast.literal_eval(value) if value.startswith(("[", "{")) else value  # as pandas writes a list
    labels = None
    if isinstance(value, dict):
        columnar = isinstance(value.get("text"), list)
        labels, value = (value.get("label"), value["text"]) if columnar else (list(value), list(value.values()))
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        labels = [item.get("label", item.get("key", item.get("id"))) for item in value]
        value = [item.get("text", item.get("value", item.get("content"))) for item in value]
    if not isinstance(value, list):
        return as_text(value, column)
    texts = [as_text(item, column) for item in value]
    prefixes = [found[1].upper() if (found := _LABEL.match(text)) else "" for text in texts]
    if prefixes == list(ascii_uppercase[: len(texts)]):
        texts = [_LABEL.sub("", text, count=1) for text in texts]
    return Choices(
        texts, list(map(str, labels)) if isinstance(labels, list) and len(labels) == len(texts) else None
    )


def infer_answer_type(readings: Iterable[dict[str, int]]) -> str:
    """Find the one answer type that fits every question. An index of 0, for example, rules out counting from 1."""
    possible, seen = set(_MEANINGS), []
    for reading in readings:
        if possible & reading.keys():
            possible &= reading.keys()
            seen += [reading] if reading not in seen else []
        if len(possible) == 1:
            break
    kinds = [kind for kind in _MEANINGS if kind in possible]
    if all(len({reading[kind] for kind in kinds}) == 1 for reading in seen):
        return kinds[0]
    flags = ", or ".join(f"--answer-type {kind} if it is {_MEANINGS[kind]}" for kind in kinds)
    raise Refused("the answers can name a choice in more than one way", f"add {flags}")
