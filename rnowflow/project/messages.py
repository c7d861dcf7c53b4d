"""Rewrites the spellings that other trainers and APIs use for a chat message into OpenAI's."""

import json
from contextlib import suppress
from typing import Any

from rnowflow.types import Message

LOSS_KEYS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "train", "training"), 0),
    **dict.fromkeys(("mask", "masked"), 1),
}
"""The keys that can make a turn context only, each with the value that does so."""

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "think", "thought", "reasoning_details")
_REASONING_PARTS = ("thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")


def normalised(message: Message) -> Message:
    """Return the message with `"weight": 0` if it is context only, and any reasoning in `reasoning_content`.

    Malformed fields are left as they are, so that validation reports them.
    """
    message = {**message, "role": message["role"].strip().lower()}
    if message["role"] == "assistant" and message.get("label") is False:
        del message["label"]
        message["weight"] = 0
    if any(message.get(key) == value for key, value in LOSS_KEYS.items()):
        message = {key: value for key, value in message.items() if key not in LOSS_KEYS} | {"weight": 0}
    if isinstance(message.get("content"), list):
        message["content"] = [_normalised_part(part) for part in message["content"]]
    if message["role"] == "assistant":
        _move_reasoning(message)
        _move_tool_calls(message)
    if isinstance(message.get("tool_calls"), list):
        message["tool_calls"] = [_normalised_call(call) for call in message["tool_calls"]]
    return message


def _normalised_part(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type") in _TEXT_PARTS:
        text = next((part[key] for key in ("text", "value", "content") if part.get(key) is not None), None)
        return {key: value for key, value in part.items() if key not in ("value", "content")} | {
            "type": "text",
            "text": text,
        }
    return part


def _move_reasoning(message: Message) -> None:
    """Move the reasoning to `reasoning_content`. An API may repeat it under several keys, so keep the first."""
    found = [_reasoning_text(message.pop(key, None)) for key in _REASONING_KEYS]
    if isinstance(parts := message.get("content"), list):
        thoughts = [part for part in parts if isinstance(part, dict) and part.get("type") in _REASONING_PARTS]
        found.append(_reasoning_text(thoughts))
        message["content"] = [part for part in parts if part not in thoughts] or ""
    if reasoning := next(filter(str.strip, found), None):
        message["reasoning_content"] = reasoning
        if message.get("content") is None:
            message["content"] = ""


def _reasoning_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_reasoning_text, value)))
    if isinstance(value, dict):
        keys = ("thinking", "reasoning", "text", "value", "content", "summary")
        return next(filter(None, (_reasoning_text(value.get(key)) for key in keys)), "")
    return value if isinstance(value, str) else ""


def _move_tool_calls(message: Message) -> None:
    """Move to `tool_calls` an older `function_call`, or the calls that LLaMA-Factory writes as content parts."""
    if message.get("tool_calls"):
        return
    if isinstance(message.get("function_call"), dict):
        message["tool_calls"] = [message.pop("function_call")]
    elif isinstance(parts := message.get("content"), list):
        calls = [part for part in parts if isinstance(part, dict) and part.get("type") == "tool_call"]
        with suppress(LookupError, TypeError, ValueError, RecursionError):
            if written := [json.loads(part["value"]) for part in calls]:
                message.update(tool_calls=written, content=[part for part in parts if part not in calls] or "")


def _normalised_call(call: Any) -> Any:
    if isinstance(call, dict) and "function" not in call and "name" in call:
        named = {"name": call["name"], "arguments": call.get("arguments", call.get("args", "{}"))}
        call = {"type": "function", "function": named} | ({"id": call["id"]} if "id" in call else {})
    if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
        return call
    if not isinstance(written := function.get("arguments"), str):
        return call
    return {**call, "function": {**function, "arguments": _decoded_arguments(written)}}


def _decoded_arguments(written: str) -> str:
    r"""Undo a second JSON encoding and `\uXXXX` escapes, either of which a model would learn to write."""
    if not written.lstrip().startswith('"') and "\\u" not in written:
        return written
    value: Any = written
    with suppress(ValueError, RecursionError):
        while isinstance(value, str):
            value = json.loads(value)
        decoded = json.dumps(value, ensure_ascii=False)
        decoded.encode()  # half of a surrogate pair must stay escaped
        return decoded
    return written
