"""Refuses a record whose prompt may lack something that another of its columns holds."""

import re
import shlex

from rnowflow.data import answers
from rnowflow.data.choices import CHOICE_LISTS, Choices, read_choices
from rnowflow.data.columns import BadRecord, Record, contains, folded, parsed
from rnowflow.data.shapes import Sample
from rnowflow.sdk import text_of

_NOT_FOR_THE_PROMPT = re.compile(
    r"(?:\w+_)?(?:id|url|title|category|topic|subject|tags?|notes?|comments?|license|authors?|name|type"
    r"|rubrics?|criteria|pattern|references?|tests?|test_\w+|solutions?|answers?|chosen|rejected|generations?"
    r"|responses?|equation|metadata|system|system_prompt|rewards|variables|docker_env)|original_\w+"
)


def check_leftovers(record: Record, sample: Sample) -> None:
    """Raise `BadRecord` if an unknown column holds sentences that the row doesn't, or what may be its choices."""
    texts = [text_of(message.get("content")) for message in (*sample.prompt, *sample.reply)]
    question, shown = texts[len(sample.prompt) - 1], "\n".join(texts)
    known = {*record.find([*answers.GOLDS, *answers.REPLIES]), *record.matching(answers.REASONING)}
    unknown = {
        name: parsed(value)
        for name, value in record.rest.items()
        if not (name in known or record.is_ignored(name) or _NOT_FOR_THE_PROMPT.fullmatch(folded(name)))
    }
    gold = str(sample.gold).strip()
    may_name_a_choice = sample.shape != "multiple choice" and re.fullmatch(r"[A-J0-9]", gold)
    for name, value in unknown.items():
        flag, is_list = shlex.quote(name), isinstance(value, list) and all(isinstance(x, str) for x in value)
        if is_list and len(value) > 1 and (may_name_a_choice or gold in value):
            raise BadRecord(
                f"`{name}` may hold the question's choices", f"add --choices {flag}, or --ignore {flag}"
            )
        text = " ".join(value) if is_list else value
        if isinstance(text, str) and _is_prose(text) and not (contains(shown, text) or contains(text, question)):
            asked = " ".join(f"--prompt {shlex.quote(n)}" for n, role in record.roles.items() if role == "prompt")
            raise BadRecord(
                f"`{name}` holds text that the model would not see",
                f"add --prompt {flag} {asked} if the question needs it, or else --ignore {flag}",
            )
    if may_name_a_choice and gold.isalpha() and not contains(question, gold) and len(unknown) > 2:
        fix = f"name each of their columns with --choices, or --ignore them; there are: {', '.join(unknown)[:300]}"
        raise BadRecord("the answer is a letter, but the prompt has no choices", fix)


def check_choices_are_shown(record: Record, sample: Sample) -> None:
    """Raise `BadRecord` if a prompt that came as messages, which is never edited, lacks the record's choices."""
    shown = "\n".join(text_of(message.get("content")) for message in sample.prompt)
    for name in record.find(CHOICE_LISTS):
        choices = read_choices(record.values[name], name)
        if isinstance(choices, Choices) and not all(contains(shown, text) for text in choices.texts):
            fix = f"name a column with the bare question with --prompt, or add --ignore {shlex.quote(name)}"
            raise BadRecord(f"the messages don't show the choices in `{name}`", fix)


def _is_prose(text: str) -> bool:
    words = len(text.split())
    is_sentence = words >= 3 and text.rstrip().endswith((".", "?", "!", ";"))
    return words >= 8 or is_sentence or "\n" in text.strip() or "。" in text
