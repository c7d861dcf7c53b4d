"""Converts conversations to OpenAI messages, from that format, from ShareGPT's or from a plain transcript."""

import json
import re
from contextlib import suppress
from typing import Any

from rnowflow.data.columns import BadRecord, as_text, normalize_name, parse_cell
from rnowflow.project.messages import normalised
from rnowflow.types import Message

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_SPEAKER = re.compile(r"(?:^|\n|<\|endoftext\|>| {2})\s*(USER|ASSISTANT|FUNCTION RESPONSE|Human|Assistant):")
_QUOTED_ARGUMENTS = re.compile(r"""("arguments":\s*)'(.*)'(\s*\})$""", re.DOTALL)


def text_message(role: str, value: Any, column: str | None = None) -> Message:
    return {"role": role, "content": as_text(value, column or role)}


def as_context(messages: list[Message]) -> list[Message]:
    """Return the messages with weight 0 on their assistant turns, which keeps those out of the loss."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def as_messages(value: Any) -> list[Message] | None:
    """Return the messages of a cell that holds one or a list of them, and None for any other cell."""
    value = parse_cell(value)
    raw = [value] if isinstance(value, dict) and {"content", "value", "tool_calls"} & value.keys() else value
    if not (isinstance(raw, list) and raw):
        return None
    if not all(isinstance(message, dict) and {"role", "from"} & message.keys() for message in raw):
        return None
    return [_message(message) for message in raw]


def from_transcript(text: str) -> list[Message] | None:
    """Read "USER: ... ASSISTANT: ...", as in Glaive's function calling data, or "Human: ... Assistant: ..."."""
    before, *pieces = _SPEAKER.split(text)
    if before.strip() or len(pieces) < 4:
        return None
    messages: list[Message] = []
    for speaker, turn in zip(pieces[::2], pieces[1::2], strict=True):
        content, _, call = turn.strip().removesuffix("<|endoftext|>").strip().partition("<functioncall>")
        if call:
            call = _QUOTED_ARGUMENTS.sub(lambda match: match[1] + match[2].replace("\\'", "'") + match[3], call)
            messages.append(tool_call_message(call) | {"content": content.strip()})
        elif content:
            messages.append(_message({"role": speaker, "content": content}))
    return messages


def split_glaive_system(text: str) -> tuple[str, list[Any]]:
    """Separate a Glaive system prompt from the tool schemas at its end, which the chat template will show."""
    prose, brace, rest = text.removeprefix("SYSTEM:").partition("{")
    rest, schemas = brace + rest, []
    with suppress(ValueError):
        while rest := rest.strip():
            schema, end = json.JSONDecoder().raw_decode(rest)
            schemas.append(schema)
            rest = rest[end:]
        return prose.strip().removesuffix("-").strip(), schemas
    return text.removeprefix("SYSTEM:").strip(), []


def are_tool_calls(value: Any) -> bool:
    calls = calls if isinstance(calls := parse_cell(value), list) else [calls]
    return bool(calls) and all(isinstance(call, dict) and "name" in call for call in calls)


def tool_call_message(value: Any) -> Message:
    """Return an assistant turn that makes the calls in `value`, each written as a name and arguments."""
    if not are_tool_calls(value):
        raise BadRecord("a function call names no function", 'write it as {"name": ..., "arguments": {...}}')
    calls = []
    for call in raw if isinstance(raw := parse_cell(value), list) else [raw]:
        arguments = call.get("arguments", call.get("parameters", {}))
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
        calls.append({"name": call["name"], "arguments": text})
    return normalised({"role": "assistant", "content": "", "tool_calls": calls})


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Give ids to the tool calls that have none. A result without an id answers the first unanswered call."""
    unanswered: list[str] = []
    for index, message in enumerate(messages):
        if isinstance(calls := message.get("tool_calls"), list) and all(isinstance(call, dict) for call in calls):
            unanswered = [call.setdefault("id", f"call_{index}_{number}") for number, call in enumerate(calls)]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
    return messages


def as_tools(value: Any) -> Any:
    """Return a cell's tool schemas in OpenAI's format."""
    if not isinstance(tools := parse_cell(value), list):
        return tools or None
    return [
        {"type": "function", "function": tool} if isinstance(tool, dict) and "name" in tool else tool
        for tool in map(parse_cell, tools)
    ]


def _message(raw: dict[str, Any]) -> Message:
    role = normalize_name(str(raw.get("role", raw.get("from", ""))))
    extra_fields = {key: value for key, value in raw.items() if key not in ("role", "from", "content", "value")}
    content = raw.get("content", raw.get("value"))
    if role in ("function_call", "tool_call"):
        return normalised(extra_fields | tool_call_message(content))
    if (isinstance(content, int | float) and content == content) or (
        isinstance(content, dict) and _ROLES.get(role, role) == "tool"
    ):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if "tool_calls" in extra_fields:
        extra_fields["tool_calls"] = parse_cell(extra_fields["tool_calls"])
    message = normalised({"role": _ROLES.get(role, role), "content": content, **extra_fields})
    content = message["content"]
    if not (all(map(_is_part, content)) if isinstance(content, list) else isinstance(content, str | None)):
        raise BadRecord(
            "a message has malformed content", 'write it as text, or as [{"type": "text", "text": ...}]'
        )
    return message


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and (part.get("type") != "text" or isinstance(part["text"], str))
