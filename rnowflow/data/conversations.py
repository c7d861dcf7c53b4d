"""Reads conversations as OpenAI's messages, whether they are in that form, in ShareGPT's or in a transcript."""

import json
import re
from contextlib import suppress
from typing import Any

from rnowflow.data.columns import BadRecord, as_text, folded, parsed
from rnowflow.project.messages import normalised
from rnowflow.types import Message

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_SPEAKER = re.compile(r"(?:^|\n|<\|endoftext\|>| {2})\s*(USER|ASSISTANT|FUNCTION RESPONSE|Human|Assistant):")
_QUOTED_ARGUMENTS = re.compile(r"""("arguments":\s*)'(.*)'(\s*\})$""", re.DOTALL)


def said(role: str, value: Any, column: str | None = None) -> Message:
    return {"role": role, "content": as_text(value, column or role)}


def as_context(messages: list[Message]) -> list[Message]:
    """Return the messages with their assistant turns left untaught."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def as_messages(value: Any) -> list[Message] | None:
    """Return the messages of a cell that holds one or a list of them, and None for any other cell."""
    value = parsed(value)
    written = [value] if isinstance(value, dict) and {"content", "value", "tool_calls"} & value.keys() else value
    if not (isinstance(written, list) and written):
        return None
    if not all(isinstance(message, dict) and {"role", "from"} & message.keys() for message in written):
        return None
    return [_message(message) for message in written]


def from_transcript(text: str) -> list[Message] | None:
    """Read "USER: ... ASSISTANT: ...", as in Glaive's function calling data, or "Human: ... Assistant: ..."."""
    before, *pieces = _SPEAKER.split(text)
    if before.strip() or len(pieces) < 4:
        return None
    messages: list[Message] = []
    for speaker, turn in zip(pieces[::2], pieces[1::2], strict=True):
        content, _, call = turn.strip().removesuffix("<|endoftext|>").strip().partition("<functioncall>")
        if call:
            call = _QUOTED_ARGUMENTS.sub(lambda found: found[1] + found[2].replace("\\'", "'") + found[3], call)
            messages.append(calling(call) | {"content": content.strip()})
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


def are_calls(value: Any) -> bool:
    calls = calls if isinstance(calls := parsed(value), list) else [calls]
    return bool(calls) and all(isinstance(call, dict) and "name" in call for call in calls)


def calling(value: Any) -> Message:
    """Return an assistant turn that makes the calls in `value`, each written as a name and arguments."""
    if not are_calls(value):
        raise BadRecord("a function call names no function", 'write it as {"name": ..., "arguments": {...}}')
    calls = []
    for call in written if isinstance(written := parsed(value), list) else [written]:
        arguments = call.get("arguments", call.get("parameters", {}))
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
        calls.append({"name": call["name"], "arguments": text})
    return normalised({"role": "assistant", "content": "", "tool_calls": calls})


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Give ids to calls that have none. A result without an id answers the first call that is still open."""
    waiting: list[str] = []
    for at, message in enumerate(messages):
        if isinstance(calls := message.get("tool_calls"), list) and all(isinstance(call, dict) for call in calls):
            waiting = [call.setdefault("id", f"call_{at}_{number}") for number, call in enumerate(calls)]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))
    return messages


def as_tools(value: Any) -> Any:
    if not isinstance(tools := parsed(value), list):
        return tools or None
    return [
        {"type": "function", "function": tool} if isinstance(tool, dict) and "name" in tool else tool
        for tool in map(parsed, tools)
    ]


def _message(written: dict[str, Any]) -> Message:
    role = folded(str(written.get("role", written.get("from", ""))))
    others = {key: value for key, value in written.items() if key not in ("role", "from", "content", "value")}
    content = written.get("content", written.get("value"))
    if role in ("function_call", "tool_call"):
        return normalised(others | calling(content))
    if (isinstance(content, int | float) and content == content) or (
        isinstance(content, dict) and _ROLES.get(role, role) == "tool"
    ):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if "tool_calls" in others:
        others["tool_calls"] = parsed(others["tool_calls"])
    message = normalised({"role": _ROLES.get(role, role), "content": content, **others})
    content = message["content"]
    if not (all(map(_is_part, content)) if isinstance(content, list) else isinstance(content, str | None)):
        raise BadRecord(
            "a message has malformed content", 'write it as text, or as [{"type": "text", "text": ...}]'
        )
    return message


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and (part.get("type") != "text" or isinstance(part["text"], str))
