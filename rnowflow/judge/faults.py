"""Decides whose fault an endpoint's error is: the reply's, the host's or the configuration's."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from rnowflow.judge import JudgeError, JudgeMisconfigured, JudgeUnavailable

_CAUSED_BY_REPLY = re.compile(
    r"context[ _](?:length|size|window)|maximum model length|too (?:long|large)|too many (?:input )?tokens(?! per)"
    r"|content[ _](?:filter|policy|management)|moderation|flagged|invalid_prompt|prohibited",
    re.IGNORECASE,
)
_BAD_KEY = re.compile(r"api[ _-]?key", re.IGNORECASE)
_BAD_MODEL = re.compile(
    r"model_not_found|(?:invalid|unknown) model|not a valid model|model\b.{0,100}\bnot (?:exist|found)",
    re.IGNORECASE,
)
_BAD_SCHEMA = re.compile(r"invalid schema|invalid_json_schema|response_format|text\.format", re.IGNORECASE)
_UNSUPPORTED = re.compile(
    r"support|unknown|unrecogni[sz]ed|unexpected|not permitted|not allowed|extra|deprecated", re.IGNORECASE
)
_KEY_FIX = (
    "check the key. OPENAI_API_KEY goes only to OpenAI; another host's belongs in LLM_JUDGE_API_KEY, "
    "which goes only to the host of LLM_JUDGE_API_URL if that is set"
)


def classify_error(status: int, text: str, body: Mapping[str, Any]) -> JudgeError:
    """Return the error for an unsuccessful response. Status 0 means that there was no response."""
    cause = f"answered {status}: {text}" if status else f"gave no answer: {text}"
    if 300 <= status < 400:
        return JudgeMisconfigured(f"answered {status}, and redirects are not followed", "use the URL it points to")
    if status == 402 or "insufficient_quota" in text:
        return JudgeMisconfigured(cause, "add credit to the account")
    # A rate limit is temporary, unless this one request is larger than the limit.
    over_the_limit = status == 413 or (status == 429 and "request too large" in text.lower())
    if over_the_limit or (status in (400, 403, 422, 500) and is_caused_by_reply(text)):
        return JudgeError(cause)
    if status in (0, 408, 409, 425, 429) or status >= 500:
        return JudgeUnavailable(cause)
    if status in (401, 403, 407) or _BAD_KEY.search(_error_message(text)):
        return JudgeMisconfigured(cause, _KEY_FIX)
    if status in (404, 405, 410) or _BAD_MODEL.search(_error_message(text)):
        return JudgeMisconfigured(cause, "check the judge's model and URL")
    if _BAD_SCHEMA.search(_error_message(text)) or unsupported_fields(text, body) - {"input", "messages"}:
        return JudgeMisconfigured(cause, "correct the judge's arguments, or use a model with structured output")
    return JudgeError(cause)


def is_caused_by_reply(text: str) -> bool:
    """Tell whether an error says that the text to grade is too long, or was stopped by a filter."""
    return _CAUSED_BY_REPLY.search(text) is not None


def unsupported_fields(text: str, body: Mapping[str, Any]) -> set[str]:
    """Return the fields of a request that the server says it doesn't support."""
    message = _error_message(text)
    return set(re.findall(r"\w+", message)) & body.keys() if _UNSUPPORTED.search(message) else set()


def _error_message(text: str) -> str:
    try:
        error = json.loads(text)["error"]
        return f"{error['message']} {error.get('code') or ''}"
    except (ValueError, LookupError, TypeError):
        return text
