"""`llm_judge`: asks a model behind an OpenAI-compatible API for a score.

This package is shipped into project environments and sandboxes, so it needs only the standard library of Python
3.9. Every worker imports this file, so the others are imported by the first call.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any


class JudgeError(Exception):
    """There is no verdict. Left uncaught, it leaves the episode out instead of scoring it 0."""


def llm_judge(
    prompt: str | Sequence[Mapping[str, Any]],
    *,
    api_url: str | None = None,
    api_key: str | None = None,
    secrets: Mapping[str, str] | None = None,
    model: str = "gpt-5-nano",
    temperature: float | None = 0.0,
    max_tokens: int | None = 1024,
    timeout: float = 520,
    schema: Mapping[str, Any] | None = None,
    score_key: str = "score",
    **request_fields: Any,
) -> Any:
    """The judge's score for `prompt`: 0 or 1, unless `schema` allows others. Await it, return it or add it up.

    `timeout` is in seconds, and covers all retries. Raises JudgeError unless the judge gives a valid score.
    """
    from rnowflow.judge.request import choose_target, pass_or_fail, request_body
    from rnowflow.judge.result import awaitable_number
    from rnowflow.judge.sending import send
    from rnowflow.judge.verdict import score_in, verdict_text

    deadline = time.monotonic() + timeout
    target = choose_target(api_url, api_key, {**os.environ, **(secrets or {})})
    schema = schema or pass_or_fail(score_key)
    if score_key not in schema.get("properties", [score_key]):
        raise JudgeError(f"the schema has no property {score_key!r}; set score_key to the one with the score")
    body = json.dumps(
        request_body(target, prompt, model, temperature, max_tokens, schema, request_fields)
    ).encode()

    def ask() -> float:
        try:
            return score_in(verdict_text(send(target, body, deadline), target.chat), score_key, schema)
        except JudgeError as error:
            cause = target.scrubbed(str(error))[:1000]
        raise JudgeError(f"the judge {model} at {target.label} {cause}")  # out here, it has no unscrubbed context

    return awaitable_number(ask)
