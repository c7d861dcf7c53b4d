"""Finds a record's gold answer, the reply to teach, and the reasoning that leads to it."""

import re
from typing import Any

from rnowflow.data.columns import BadRecord, Columns, Record, as_text, contains, folded, is_empty, parsed

GOLDS = (
    *("final_answer", "final_answers", "ground_truth", "expected_answer", "gold", "gold_answer", "golden_answers"),
    *(
        "correct_answer",
        "ideal",
        "answer",
        "answers",
        "answerkey",
        "answer_key",
        "answer_index",
        "answer_idx",
        "correct_option",
    ),
)
SOLUTIONS = ("solution", "generated_solution", "worked_solution")
REPLIES = ("completion", "output", "response", *SOLUTIONS, "target")

_VERDICTS = ("label", "kto_tag", "is_correct", "correct", "desirable", "thumbs_up", "loss", "loss_weight")
_BAD = ("false", "no", "bad", "rejected", "undesirable", "incorrect", "wrong", "thumbs_down")
_ZERO = ("0", "0.0", "-1", "-1.0", "negative")
REASONING = re.compile(
    r"(?:\w+_)?(?:reasoning|thinking|thoughts?|cot|rationale)(?:_(?:content|traces?|steps|process|trajector\w+))?"
    r"|think|chain_of_thought|explanation|scratchpad"
)
_REASONING_MODES = ("on", "off", "true", "false", "none", "low", "medium", "high")
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s$]+))")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()]|\\text|[{}]|and|or|\w\s*=)*")


def gold_column(record: Record, columns: Columns, *, has_reply: bool) -> str | None:
    """Return the column that best gives the final answer. `label` is one only where nothing else could be."""
    if columns.answer:
        return record.named(columns.answer)
    found = record.find([*GOLDS, *REPLIES])
    if not (found or has_reply):
        found = record.find(["correct", "label"]) or record.find([*GOLDS, *REPLIES], or_empty=True)
    return found[0] if found else None


def acceptable(value: Any, column: str) -> str | list[str]:
    """Return a gold answer as text, or several as a list, of which any one is right."""
    if folded(column).endswith("answers"):
        value = parsed(value)
    if isinstance(value, dict) and folded(column) not in REPLIES:
        if isinstance(value.get("aliases"), list):  # TriviaQA
            value = [value.get("value"), *value["aliases"]]
        elif "answer_start" in value or value.keys() in ({"text"}, {"target"}):  # SQuAD, Search-R1
            value = value.get("text", value.get("target"))
    if isinstance(value, list) and value and folded(column) not in REPLIES:
        items = [item.get("text", item) if isinstance(item, dict) else item for item in value]
        if not any(isinstance(item, dict | list) for item in items):
            texts = list(dict.fromkeys(as_text(item, column) for item in items if not is_empty(item)))
            return texts if len(texts) > 1 else as_text(texts[0] if texts else None, column)
    return as_text(value, column)


def final_answer(solution: str) -> tuple[str, str] | None:
    r"""Return the answer that a worked solution marks, and the name of the data set known for that mark."""
    if found := re.search(r"(?:^|\s)#### ?([^\n#]+)$", solution.rstrip()):
        return found[1].strip(), "GSM8K"
    if found := re.search(r"<answer>((?:(?!<answer>).)+)</answer>$", solution.rstrip(), re.DOTALL):
        return final_answer(found[1]) or (found[1].strip(), "worked solutions")
    boxes: list[str] = []
    end = 0
    for box in _BOX.finditer(solution):
        if box.start() < end:
            continue
        if not _BETWEEN_BOXES.fullmatch(solution[end : box.start()]):
            boxes = []
        end = box.end() if box[1] else _closing_brace(solution, box.end())
        boxes.append(box[1].rstrip(".,") if box[1] else solution[box.end() : end - 1].strip())
    if any(boxes) and end <= len(solution):
        return ", ".join(dict.fromkeys(boxes)), "MATH"
    if found := re.search(r"\bThe (?:final )?answer is:? *([^\n]{1,60}?)\.?$", solution.rstrip()):
        return found[1], "worked solutions"
    return None


def _closing_brace(text: str, start: int) -> int:
    """Return the position after the brace that closes the group at `start`, or one past the end if none does."""
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.end()
    return len(text) + 1


def worked_reply(record: Record, answer: str, column: str) -> str:
    """Return the reply to teach: the working, where another column has it, and otherwise the bare `answer`."""
    if not (found := record.find([*REPLIES, "answer"])):
        return answer
    name = found[0]
    reply = as_text(record.take(name, "reply"), name)
    if final_answer(reply) or contains(reply.replace("$", " "), answer.replace("$", " ")):
        return reply
    if folded(name) in (*SOLUTIONS, "answer"):
        return f"{reply.rstrip()}\n\n{answer}"
    raise BadRecord(
        f"`{name}` and `{column}` could each be the reply to teach", f"add --answer {name} or --answer {column}"
    )


def take_reasoning(record: Record, columns: Columns) -> str | None:
    found = [record.named(columns.reasoning)] if columns.reasoning else record.matching(REASONING)
    texts = {}
    for name in found:
        value = record.values[name]
        steps = value if isinstance(value, list) else [value]
        if all(isinstance(step, str) for step in steps) and str(value).strip().lower() not in _REASONING_MODES:
            texts[name] = "\n".join(steps).strip().removeprefix("<think>").removesuffix("</think>").strip()
        elif isinstance(value, dict | list):
            texts[name] = as_text(value, name)
    if len(set(texts.values())) > 1:
        raise BadRecord(f"{' and '.join(texts)} each hold reasoning", "name the one to teach with --reasoning")
    for name in texts:
        record.take(name, "reasoning")
    return next(iter(texts.values()), None)


def is_rejected(record: Record, columns: Columns) -> bool:
    """Tell whether a column, such as KTO's `label`, marks the record's reply as a bad one."""
    for name in [record.named(columns.keep_if)] if columns.keep_if else record.find(_VERDICTS):
        verdict = folded(str(record.values[name]))
        is_certain = columns.keep_if or folded(name) != "label"
        if verdict in _BAD or (is_certain and (verdict in _ZERO or is_empty(record.values[name]))):
            record.take(name, "filter")
            return True
        if verdict in _ZERO:
            raise BadRecord(
                f"`{name}` may mark the reply as a bad one",
                f"add --keep-if {name} to leave such rows out, or --ignore {name} if it means something else",
            )
        if columns.keep_if or verdict == "true":
            record.take(name, "filter")
    return False
