"""Translates between our messages and those that chat endpoints accept and return."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal

from rnowflow.api import Message, Reply

_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")


def to_wire(messages: Sequence[Message], with_reasoning: bool) -> list[Message]:
    """Endpoints take no image from a tool, so images follow a turn's last result, in a user message."""
    wire: list[Message] = []
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        moved: list[dict[str, Any]] = []
        for message in run:
            sent = {name: message[name] for name in _FIELDS if message.get(name)}
            sent.setdefault("content", "")
            if are_results:
                sent.pop("name", None)
                moved += _take_images(sent)
            if "tool_calls" in sent:
                sent["tool_calls"] = [_sendable(call) for call in sent["tool_calls"]]
            # Some models need the thinking that led to a call, to go on from its result. None needs the rest.
            if not (with_reasoning and "tool_calls" in sent):
                sent.pop("reasoning_content", None)
            wire.append(sent)
        if moved:
            wire.append({"role": "user", "content": moved})
    return wire


def _take_images(result: Message) -> list[dict[str, Any]]:
    parts = result["content"]
    if isinstance(parts, str):
        return []
    images = [part for part in parts if part["type"] == "image_url"]
    result["content"] = _text(parts) or ("(see the image below)" if images else "")
    return (
        [{"type": "text", "text": f"From the tool call {result.get('tool_call_id')}:"}, *images] if images else []
    )


def _sendable(call: dict[str, Any]) -> dict[str, Any]:
    """Servers parse the calls in a history, and reject all of it for one that the model wrote badly."""
    arguments = _as_text(call["function"].get("arguments"))
    try:
        valid = isinstance(json.loads(arguments), dict)
    except (ValueError, RecursionError):
        valid = False
    function = {
        "name": call["function"].get("name") or "unknown",
        "arguments": arguments if valid else json.dumps({"malformed_arguments": arguments}),
    }
    return {**call, "type": "function", "function": function}


def prefill_of(messages: Sequence[Message]) -> str | None:
    """The start of the reply, if the last message is one that the model is to continue."""
    last = messages[-1]
    return _text(last.get("content")) if last["role"] == "assistant" and not last.get("tool_calls") else None


def from_wire(answer: Any, prefill: str | None = None) -> Reply:
    """Raises LookupError, TypeError or AttributeError if it is no chat completion."""
    choice = answer["choices"][0]
    given, finish = choice["message"], choice.get("finish_reason")
    if finish in ("error", "abort"):
        raise LookupError(finish)
    text = (prefill or "") + _text(given.get("content") or given.get("refusal"))
    content, thinking, written = text, "", ""
    if text.lstrip().startswith("<think>") or ("</think>" in text and "<think>" not in text):
        thinking, _, content = text.lstrip().removeprefix("<think>").partition("</think>")
        content = content.lstrip()
        written = text[: len(text) - len(content)]
        written = written if "<think>" in written else f"<think>{written}"  # the server's template opened it

    message: Message = {"role": "assistant", "content": content}
    if thinking := _text(given.get("reasoning_content") or given.get("reasoning")) or thinking.strip():
        message["reasoning_content"] = thinking
        cut_off = finish == "length" and not (content or given.get("tool_calls"))
        written = written or f"<think>{thinking}" + ("" if cut_off else "</think>\n\n")
    if calls := given.get("tool_calls"):
        message["tool_calls"] = [_call(call) for call in calls]
    usage = answer.get("usage") or {}
    tokens = usage.get("total_tokens") or (usage.get("prompt_tokens") or 0) + (usage.get("completion_tokens") or 0)
    ended: Literal["length", "stop"] = "length" if finish == "length" else "stop"
    return Reply(message=message, ended=ended, context_tokens=tokens, thinking=written)


def _call(given: dict[str, Any]) -> dict[str, Any]:
    """Fields that we don't know stay, since some services sign their calls and want the signature back."""
    function = given.get("function") or {}
    kept = {name: value for name, value in given.items() if value and name != "index"}
    read = {"name": function.get("name") or "", "arguments": _as_text(function.get("arguments"))}
    return {**kept, "type": "function", "function": read}


def _as_text(arguments: Any) -> str:
    return arguments or "{}" if arguments is None or isinstance(arguments, str) else json.dumps(arguments)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return content if isinstance(content, str) else ""
