"""Recognises the usual shapes of training data, and reads each as a prompt and its answer."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rnowflow.data.spreadsheets import is_spreadsheet_error
from rnowflow.errors import suggest
from rnowflow.sdk import text_of
from rnowflow.types import Message

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "instruction", "problem", "query", "input")
_ANSWERS = ("completion", "answer", "output", "response", "solution", "target")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}


class BadRecord(Exception):
    """Its arguments are a cause and a fix."""


@dataclass(frozen=True)
class Columns:
    """Those that the user has named. Case and surrounding spaces don't count."""

    prompt: str | None = None
    answer: str | None = None

    def choose(self, names: Iterable[str], *, text: bool = False) -> tuple[str | None, str | None]:
        present = set(map(folded, names))
        prompts = [self.prompt] if self.prompt else ["text"] if text else [*_CONVERSATIONS, *_PROMPTS]
        answers = [self.answer] if self.answer else _ANSWERS
        prompt = next((one for one in map(folded, prompts) if one in present), None)
        return prompt, next((one for one in map(folded, answers) if one in present - {prompt}), None)


@dataclass
class Sample:
    shape: str
    messages: list[Message]
    """Without the last reply."""
    reply: list[Message] = field(default_factory=list)
    """What SFT teaches."""
    answer: Any = None
    """What a reward compares with."""
    tools: Any = None
    rest: dict[str, Any] = field(default_factory=dict)


def folded(name: str) -> str:
    return name.strip().casefold()


def read_text(record: dict[str, Any], columns: Columns) -> str:
    column, _ = columns.choose(record, text=True)
    if column is None:
        raise _no_column("texts", columns.prompt, record)
    return _text({folded(name): value for name, value in record.items()}[column], column)


def read_sample(record: dict[str, Any], columns: Columns) -> Sample:
    prompt_column, answer_column = columns.choose(record)
    if prompt_column is None:
        raise _no_column("prompts", columns.prompt, record)
    if columns.answer and answer_column is None:
        raise _no_column("answers", columns.answer, record)
    fields = {folded(name): value for name, value in record.items()}
    sample = _opening(fields, prompt_column)
    if answer_column:
        _add_answer(sample, _parsed(fields.pop(answer_column), as_messages=True), answer_column)
    if len(sample.messages) > 1 and sample.messages[-1]["role"] == "assistant":
        sample.reply = [sample.messages.pop()]
        sample.answer = sample.answer or text_of(sample.reply[0].get("content"))

    if isinstance(grading := fields.get("reward_model"), dict) and "ground_truth" in grading:
        sample.shape, sample.answer = "verl", fields.pop("reward_model")["ground_truth"]
        worked = extra.get("answer") if isinstance(extra := fields.get("extra_info"), dict) else None
        sample.reply = sample.reply or [_said("assistant", worked or sample.answer)]
    system = fields.pop("system", None) or fields.pop("system_prompt", None)
    if system and sample.messages[0]["role"] != "system":
        sample.messages.insert(0, _said("system", system))
    sample.tools = _tools(_parsed(fields.pop("tools", None)))
    sample.rest = {name: value for name, value in record.items() if folded(name) in fields and value != ""}
    return sample


def _opening(fields: dict[str, Any], column: str) -> Sample:
    value = _parsed(fields.pop(column), as_messages=column not in _CONVERSATIONS)
    if isinstance(value, list):
        if not value or not all(isinstance(one, dict) for one in value):
            raise BadRecord(f"`{column}` is not a list of messages", 'write each as {"role": ..., "content": ...}')
        shape = (
            "ShareGPT"
            if "from" in value[0]
            else "OpenAI chat"
            if column in _CONVERSATIONS
            else "prompt/completion"
        )
        return Sample(shape, _with_call_ids(list(map(_message, value))))
    text = _text(value, column)
    if column != "instruction":
        return Sample("prompt/completion" if column == "prompt" else "question and answer", [_said("user", text)])
    history = _parsed(fields.pop("history", None)) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise BadRecord("`history` is not a list of pairs", "write it as [[question, answer], ...]")
    earlier = [_said(role, one) for pair in history for role, one in zip(("user", "assistant"), pair, strict=True)]
    given = [fields.pop(name, None) for name in ("input", "context")]
    parts = [text, *(_text(one, "input") for one in given if one is not None and str(one).strip())]
    return Sample("Alpaca", [*earlier, _said("user", "\n\n".join(parts))])


def _add_answer(sample: Sample, value: Any, column: str) -> None:
    if _are_messages(value):
        sample.reply = list(map(_message, value))
        sample.answer = text_of(sample.reply[-1].get("content"))
    else:
        sample.answer = text = _text(value, column)
        sample.reply = [_said("assistant", text)]
        if (last_line := text.rstrip().rpartition("\n")[2]).startswith("#### "):
            sample.shape, sample.answer = "GSM8K", last_line.removeprefix("####").strip()


def _message(written: dict[str, Any]) -> Message:
    role = folded(str(written.get("role", written.get("from", ""))))
    others = {key: value for key, value in written.items() if key not in ("role", "from", "content", "value")}
    content = written.get("content", written.get("value"))
    if role != "function_call":
        return {"role": _ROLES.get(role, role), "content": content, **others}
    calls = calls if isinstance(calls := _parsed(content), list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise BadRecord("a function_call names no function", 'write it as {"name": ..., "arguments": {...}}')
    functions = [
        {"name": one["name"], "arguments": json.dumps(_parsed(one.get("arguments", {})))} for one in calls
    ]
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": f} for f in functions],
    }


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """ShareGPT has none: a result answers the first call that is still open."""
    waiting: list[str] = []
    for at, message in enumerate(messages):
        if isinstance(calls := message.get("tool_calls"), list) and all(isinstance(one, dict) for one in calls):
            waiting = [call.setdefault("id", f"call_{at}_{number}") for number, call in enumerate(calls)]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))
    return messages


def _tools(tools: Any) -> Any:
    if not isinstance(tools, list):
        return tools or None
    return [
        {"type": "function", "function": one} if isinstance(one, dict) and "name" in one else one for one in tools
    ]


def _parsed(value: Any, *, as_messages: bool = False) -> Any:
    """A cell may hold JSON. Where it may as well be text, only messages are taken for it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            return parsed if not as_messages or _are_messages(parsed) else value
    return value


def _are_messages(value: Any) -> bool:
    return (
        bool(value)
        and isinstance(value, list)
        and all(isinstance(one, dict) and {"role", "from"} & one.keys() for one in value)
    )


def _said(role: str, value: Any) -> Message:
    return {"role": role, "content": _text(value, role)}


def _text(value: Any, column: str) -> str:
    if value is None or value != value or not str(value).strip():
        raise BadRecord(f"`{column}` is empty", "fill it in, or remove the row")
    if is_spreadsheet_error(value):
        raise BadRecord(f"`{column}` holds a spreadsheet's error, {value}", "mend its formula")
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _no_column(holding: str, named: str | None, record: dict[str, Any]) -> BadRecord:
    if named:
        return BadRecord(f"there is no column {named!r}", suggest(named, record))
    flags = "--prompt COLUMN" + " --answer COLUMN" * (holding == "prompts")
    return BadRecord(
        f"no column is known to hold the {holding}", f"name it with {flags}; there are: {', '.join(record)[:300]}"
    )
