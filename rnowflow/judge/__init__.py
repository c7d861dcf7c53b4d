"""`llm_judge`: asks a model behind an OpenAI-compatible API for a score.

This package is shipped into project environments and sandboxes, so it needs only the standard library of Python
3.9. Every worker imports this file, so the others are imported by the first call.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from rnowflow.sdk import Unavailable, seconds_left


class JudgeError(Exception):
    """The judge gave no verdict. Unless a subclass says otherwise, the reply may be why, and the episode fails."""


class JudgeUnavailable(JudgeError, Unavailable):
    """The judge's host is down or overloaded. The reward is tried again, and then the episode is left out."""


class JudgeMisconfigured(JudgeError):
    """No reply could be judged with this key, model, URL or request, so the run stops."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return self.cause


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
    """Return a judge model's score for `prompt`: 0 or 1, unless `schema` allows others.

    The score can be awaited, returned or used as a number. `timeout` is in seconds, and covers all retries.
    JudgeError is raised unless the judge gives a valid score.
    """
    from rnowflow.judge.request import binary_schema, choose_target, request_body
    from rnowflow.judge.result import awaitable_number
    from rnowflow.judge.sending import send
    from rnowflow.judge.verdict import parse_score

    # An outage must be reported before the reward's own time limit, which counts against the episode.
    left = seconds_left()
    deadline = time.monotonic() + min(timeout, max(left - 2, 0.8 * left))
    target = choose_target(api_url, api_key, {**os.environ, **(secrets or {})})
    schema = schema or binary_schema(score_key)
    if score_key not in schema.get("properties", [score_key]):
        fix = "set score_key to the one with the score"
        raise JudgeMisconfigured(f"the judge's schema has no property {score_key!r}", fix)
    body = request_body(target, prompt, model, temperature, max_tokens, schema, request_fields)

    def ask() -> float:
        try:
            return parse_score(send(target, body, deadline), score_key, schema)
        except JudgeError as error:
            kind, (cause, *fix) = type(error), error.args
        # Raised outside `except`, the new error has no `__context__` that could quote the key.
        raise kind(f"the judge {model} at {target.label} {target.conceal(cause)[:1000]}", *fix)

    return awaitable_number(ask)
