"""Chooses the judge's endpoint and API key, and builds the request."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from rnowflow.judge import JudgeMisconfigured
from rnowflow.sdk import replace_secrets

_OPENAI_HOST = "api.openai.com"
_CONCURRENCY = 16


class Target(NamedTuple):
    """A judge's endpoint, with the key that belongs to it."""

    url: str
    key: str
    chat: bool
    """Whether it speaks Chat Completions rather than Responses."""
    concurrency: int

    @property
    def label(self) -> str:
        return self.url.partition("?")[0]

    def conceal(self, text: str) -> str:
        """Hide the API key and the URL's query values, which an endpoint may quote in an error."""
        values = [pair.partition("=")[2] for pair in urlsplit(self.url).query.split("&")]
        keys = [self.key, *(value for value in values if len(value) >= 8)]
        return replace_secrets(text, dict.fromkeys(keys, "<key>"))


def choose_target(api_url: str | None, api_key: str | None, settings: Mapping[str, str]) -> Target:
    """Return the endpoint that the arguments name, or else the environment variables in `settings`."""
    named = api_url or settings.get("LLM_JUDGE_API_URL")
    url = _endpoint(named or f"https://{_OPENAI_HOST}")
    key = (api_key or _key_for(url, settings)).strip()
    if not (key or named):
        raise JudgeMisconfigured("llm_judge has no endpoint", "put OPENAI_API_KEY or LLM_JUDGE_API_URL in .env")
    if not re.fullmatch(r"[!-~]*", key):
        cause = "the judge's key has a space, a line break or a non-ASCII character"
        raise JudgeMisconfigured(cause, "paste it again")
    concurrency = settings.get("LLM_JUDGE_CONCURRENCY") or str(_CONCURRENCY)
    if not concurrency.isdecimal() or int(concurrency) < 1:
        cause = f"LLM_JUDGE_CONCURRENCY can't be {concurrency!r}"
        raise JudgeMisconfigured(cause, "set a whole number of at least 1")
    return Target(url, key, urlsplit(url).path.endswith("/chat/completions"), int(concurrency))


def _key_for(url: str, settings: Mapping[str, str]) -> str:
    """Return the key that belongs to `url`'s host. LLM_JUDGE_API_KEY belongs to LLM_JUDGE_API_URL, if set."""
    scheme, host, port = origin = _origin(url)
    is_openai = (scheme, port) == ("https", 443) and f".{host}".endswith(f".{_OPENAI_HOST}")
    if is_openai and settings.get("OPENAI_API_KEY"):
        return settings["OPENAI_API_KEY"]
    configured_url = settings.get("LLM_JUDGE_API_URL")
    return (
        settings.get("LLM_JUDGE_API_KEY", "")
        if not configured_url or _origin(_endpoint(configured_url)) == origin
        else ""
    )


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _endpoint(url: str) -> str:
    """Append the usual API path to a base URL. Any other URL is returned as it is."""
    if not re.fullmatch(
        r"https?://(?:[\w.-]+|\[[\da-f:]+\])(?::[1-6]?\d{1,4})?(?:[/?][!-~]*)?",
        url.strip(),
        re.IGNORECASE | re.ASCII,
    ):
        fix = "write http(s)://HOST[:PORT][/PATH], with no user name or password"
        raise JudgeMisconfigured("the judge's URL can't be used", fix)
    parts = urlsplit(url.strip())
    path = parts.path.rstrip("/") or "/v1"
    if re.search(r"/(?:v\d\w*|openai)$", path):
        path += "/responses" if parts.hostname == _OPENAI_HOST else "/chat/completions"
    return parts._replace(path=path).geturl()


def request_body(
    target: Target,
    prompt: str | Sequence[Mapping[str, Any]],
    model: str,
    temperature: float | None,
    max_tokens: int | None,
    schema: Mapping[str, Any],
    fields: Mapping[str, Any],
) -> dict[str, Any]:
    gpt5 = model.rpartition("/")[2].startswith("gpt-5")
    output = {"name": "verdict", "schema": schema, "strict": _is_strict(schema)}
    body: dict[str, Any] = {"model": model, "temperature": None if gpt5 else temperature}
    if target.chat:
        renamed = gpt5 or urlsplit(target.url).hostname == _OPENAI_HOST or "max_completion_tokens" in fields
        body["messages"] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        body["max_completion_tokens" if renamed else "max_tokens"] = max_tokens
        body["response_format"] = {"type": "json_schema", "json_schema": output}
    else:
        body.update(input=prompt, max_output_tokens=max_tokens)
        fields = {**fields, "text": {"format": {"type": "json_schema", **output}, **(fields.get("text") or {})}}
    return {name: value for name, value in {**body, **fields}.items() if value is not None}


def binary_schema(key: str) -> dict[str, Any]:
    score = {"type": "integer", "enum": [0, 1]}
    return {"type": "object", "properties": {key: score}, "required": [key], "additionalProperties": False}


def _is_strict(schema: Any) -> bool:
    """Tell whether OpenAI can enforce a schema: each object must be closed and require all its properties."""
    if not isinstance(schema, Mapping):
        return not isinstance(schema, list) or all(map(_is_strict, schema))
    if schema.get("type") == "object":
        optional = set(schema.get("properties", ())) - set(schema.get("required", ()))
        if optional or schema.get("additionalProperties") is not False:
            return False
    return all(map(_is_strict, schema.values()))
