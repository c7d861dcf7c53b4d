"""Refuses a record if an unused column may hold a part of the question that the prompt lacks."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from rnowflow.data import answers
from rnowflow.data.choices import CHOICE_LISTS, Choices, read_choices
from rnowflow.data.columns import (
    CONTEXTS,
    BadRecord,
    Record,
    as_text,
    contains,
    is_empty,
    is_number,
    normalize_name,
    parse_cell,
)
from rnowflow.data.shapes import Sample
from rnowflow.sdk import text_of

_NOT_FOR_THE_PROMPT = re.compile(
    r"(?:\w+_)?(?:id|url|title|category|topic|subject|tags?|notes?|comments?|license|authors?|name|type"
    r"|rubrics?|criteria|pattern|references?|tests?|test_\w+|solutions?|answers?|chosen|rejected|generations?"
    r"|responses?|equation|metadata|system|system_prompt|rewards|variables|docker_env)|original_\w+"
)
# An object or a list of numbers in these columns says how the row was made or is graded.
_BOOKKEEPING = re.compile(
    r"(?:\w+_)?(?:info|meta|extras?|details|stats|config|settings|params|args|kwargs|usage|source|reward_model"
    r"|annotations?|ids|indices|tokens|mask|embeddings?|spans?|offsets?|start|end|scores?|ratings?|rates?|votes"
    r"|labels|lengths?|counts?|logprobs|difficulty|levels?|grades?|years?|pages?)"
)
_PROBLEM_DATA = re.compile(r"data|facts|givens?|values|numbers|sentence|premise|hypothesis|expression|code")


def check_left_out_choices(record: Record, sample: Sample) -> None:
    """Raise `BadRecord` if the answer may name a choice that the prompt doesn't show."""
    if sample.choices:
        return
    gold, unknown = str(sample.gold).strip(), _unknown_columns(record)
    for name, role in record.roles.items():
        if role == "choices" and len(gold) == 1 and not contains(str(record.values[name]).lower(), gold.lower()):
            fix = "write them as a JSON list, or give each a column and name those with --choices"
            raise BadRecord(f"the choices in `{name}` are one text, which has no option {gold}", fix)
    may_name_a_choice = sample.shape != "multiple choice" and re.fullmatch(r"[A-J0-9]", gold)
    for name, value in unknown.items():
        is_list = isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)
        is_keyed = isinstance(value, dict) and len(value) > 1 and (gold in value or "choices" in value)
        if is_keyed or (is_list and (may_name_a_choice or gold in value)):
            flag = shlex.quote(name)
            fix = f"add --choices {flag}, or --ignore {flag}"
            raise BadRecord(f"`{name}` may hold the question's choices", fix)


def check_left_out_text(record: Record, sample: Sample) -> None:
    """Raise `BadRecord` if an unknown column holds sentences or facts that the row doesn't."""
    texts = [text_of(message.get("content")) for message in (*sample.prompt, *sample.reply)]
    question, unknown = texts[len(sample.prompt) - 1], _unknown_columns(record)
    for name, value in unknown.items():
        is_problem_data = _PROBLEM_DATA.fullmatch(normalize_name(name)) is not None
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = " ".join(value)
        if isinstance(value, str):
            matters = _is_prose(value) or (is_problem_data and not re.fullmatch(r"[\w.-]*", value))
            is_missing = matters and not (contains("\n".join(texts), value) or contains(value, question))
        elif (
            isinstance(value, dict | list)
            and sample.gold is not None
            and not _BOOKKEEPING.fullmatch(normalize_name(name))
        ):
            is_missing = (is_problem_data or _holds_facts(value, question)) and not _shows(question, value)
        else:
            continue
        if is_missing:
            flag = shlex.quote(name)
            prompt_columns = (column for column, role in record.roles.items() if role == "prompt")
            prompt_flags = " ".join(f"--prompt {shlex.quote(column)}" for column in prompt_columns)
            raise BadRecord(
                f"`{name}` holds {'text' if isinstance(value, str) else 'values'} that the model would not see",
                f"add --prompt {flag} {prompt_flags} if the question needs it, or else --ignore {flag}",
            )
    gold = str(sample.gold).strip()
    is_letter = sample.shape != "multiple choice" and re.fullmatch(r"[A-J]", gold)
    if is_letter and not contains(question, gold) and len(unknown) > 2:
        fix = f"name each of their columns with --choices, or --ignore them; there are: {', '.join(unknown)[:300]}"
        raise BadRecord("the answer is a letter, but the prompt has no choices", fix)


def check_messages_show_all(record: Record, sample: Sample) -> None:
    """Raise `BadRecord` if a prompt given as messages lacks the choices or a passage. Messages aren't edited."""
    shown = "\n".join(text_of(message.get("content")) for message in sample.prompt)
    for name in record.find([*CHOICE_LISTS, *CONTEXTS]):
        value = parse_cell(record.values[name])
        if is_choices := normalize_name(name) in CHOICE_LISTS:
            value = choices.texts if isinstance(choices := read_choices(value, name), Choices) else None
        if not _shows(shown, value):
            fix = f"name a column with the bare question with --prompt, or add --ignore {shlex.quote(name)}"
            raise BadRecord(f"the messages don't show the {'choices' if is_choices else 'text'} in `{name}`", fix)


def _unknown_columns(record: Record) -> dict[str, Any]:
    known = {*record.find([*answers.GOLDS, *answers.REPLIES]), *record.matching(answers.REASONING)}
    return {
        name: parse_cell(value)
        for name, value in record.unused.items()
        if not (name in known or record.is_ignored(name) or _NOT_FOR_THE_PROMPT.fullmatch(normalize_name(name)))
    }


def _holds_facts(value: dict[str, Any] | list[Any], question: str) -> bool:
    """Tell whether `value` is a list of numbers, holds sentences, or has a key that the question mentions."""
    leaves = list(_leaves(value))
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        return len(leaves) > 1 and all(map(is_number, leaves))
    keys = map(str, value) if isinstance(value, dict) else ()
    return any(contains(question, key) for key in keys if not _NOT_FOR_THE_PROMPT.fullmatch(key)) or any(
        isinstance(leaf, str) and _is_prose(leaf) for leaf in leaves
    )


def _shows(text: str, value: Any) -> bool:
    return all(contains(text, as_text(leaf, "a column")) for leaf in _leaves(value))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif not is_empty(value):
        yield value


def _is_prose(text: str) -> bool:
    words = len(text.split())
    is_sentence = words >= 3 and text.rstrip().endswith((".", "?", "!", ";"))
    return words >= 8 or is_sentence or "\n" in text.strip() or re.search(r"[。\uff0c]", text) is not None
