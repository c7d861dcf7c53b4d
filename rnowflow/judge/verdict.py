"""Reads the score out of an endpoint's answer."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from rnowflow.judge import JudgeError, JudgeUnavailable
from rnowflow.judge.faults import is_caused_by_reply

_WRAPPED = re.compile(r"(?:.*</think>)?\s*(?:```(?:json)?)?(.*?)(?:```)?", re.DOTALL)


def verdict_text(text: str, chat: bool) -> str:
    """Return the judge's text from the body of a Chat Completions or Responses answer."""
    try:
        answer = json.loads(text)
        if chat:
            choice = answer["choices"][0]
            verdict, refusal = choice["message"].get("content") or "", choice["message"].get("refusal")
            unfinished = choice.get("finish_reason")
            unfinished = unfinished if unfinished in ("length", "content_filter", "error", "abort") else None
        else:
            parts = [part for item in answer["output"] if item["type"] == "message" for part in item["content"]]
            verdict = "".join(part["text"] for part in parts if part["type"] == "output_text")
            refusal = "".join(part["refusal"] for part in parts if part["type"] == "refusal")
            unfinished = (answer.get("incomplete_details") or {}).get("reason") or answer.get("error")
            if answer.get("status") not in (None, "completed"):
                unfinished = unfinished or answer["status"]
        if isinstance(verdict, list):
            verdict = "".join(part["text"] for part in verdict if part["type"] == "text")
    except (ValueError, LookupError, TypeError, AttributeError):
        # Gateways answer 200 with an error of their own, or of the server behind them.
        kind = JudgeError if is_caused_by_reply(text) else JudgeUnavailable
        raise kind(f"sent no {'Chat Completions' if chat else 'Responses'} answer: {text}") from None
    if refusal:
        raise JudgeError(f"refused: {refusal}")
    if unfinished in ("length", "max_output_tokens"):
        raise JudgeError("was cut off before its verdict; raise max_tokens, which also counts its reasoning")
    if unfinished:
        kind = JudgeError if is_caused_by_reply(str(unfinished)) else JudgeUnavailable
        raise kind(f"did not finish: {unfinished}")
    return str(verdict)


def parse_score(verdict: str, key: str, schema: Mapping[str, Any]) -> float:
    """Return the score in a verdict, checked against the schema, since not every server enforces it."""
    bare = _WRAPPED.fullmatch(verdict.strip())
    assert bare is not None
    try:
        value = json.loads(bare[1])[key]
        score = float(value)
    except (ValueError, LookupError, TypeError, OverflowError):
        raise JudgeError(f"gave a verdict with no number under {key!r}: {verdict!r}") from None
    rule = schema.get("properties", {}).get(key, {})
    listed = "enum" not in rule or value in rule["enum"] or score in rule["enum"]
    in_range = rule.get("minimum", -math.inf) <= score <= rule.get("maximum", math.inf)
    if not (listed and in_range and math.isfinite(score)):
        raise JudgeError(f"gave the score {value!r}, which the schema doesn't allow")
    return score
