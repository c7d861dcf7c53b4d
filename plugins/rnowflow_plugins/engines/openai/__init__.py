"""`rollout=openai`: a model behind any OpenAI-compatible Chat Completions endpoint."""

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from rnowflow.api import Endpoint, Refused, RemoteEngine, SettingError

_URL = re.compile(r"https?://(?:[\w.-]+|\[[\da-f:]+\])(?::\d{1,5})?(?:[/?][!-~]*)?", re.IGNORECASE | re.ASCII)
_RESERVED_FIELDS = ("model", "messages", "tools", "stream", "n")


@dataclass(frozen=True, kw_only=True)
class OpenAIEngine(RemoteEngine):
    """The settings of an OpenAI-compatible endpoint. It serves every command except training."""

    api_url: str = ""
    """A base URL such as `http://127.0.0.1:8000/v1`, or the whole path to `/chat/completions`."""
    api_key_name: str | None = None
    """The variable in `.env` or the shell that holds the key. If unset, only OpenAI's own host gets a key."""
    max_requests: int = 16
    """The most requests in flight at once."""
    request_timeout: float = 600
    """The time limit in seconds for one attempt at a request, and also for all of its retries."""
    request_fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Fields to add to every request. A null removes that field."""

    def __post_init__(self) -> None:
        if not self.api_url:
            raise SettingError("api_url", "is missing", "set it, for example to http://127.0.0.1:8000/v1")
        if not _URL.fullmatch(self.api_url):
            raise SettingError("api_url", "is not a URL", "write http(s)://HOST[:PORT][/PATH], with no password")
        if urlsplit(self.api_url).path.rstrip("/").endswith("/responses"):
            raise SettingError(
                "api_url", "is a Responses endpoint, but only Chat Completions is supported", "remove /responses"
            )
        if self.api_key_name is not None and not re.fullmatch(r"[A-Z_][A-Z\d_]*", self.api_key_name):
            fix = "put MY_KEY=... in .env, and set this to MY_KEY, in capitals"
            raise SettingError("api_key_name", "must be the name of a variable, not the key itself", fix)
        if self.max_requests < 1:
            raise SettingError("max_requests", "must be at least 1", "raise it, or remove it")
        if self.request_timeout <= 0:
            raise SettingError("request_timeout", "must be above 0", "raise it, or remove it")
        if reserved := [name for name in _RESERVED_FIELDS if name in self.request_fields]:
            raise SettingError("request_fields", f"can't set {', '.join(reserved)}", "remove that field")

    @property
    def url(self) -> str:
        """The full URL of `/chat/completions`, with the query of `api_url`."""
        parts = urlsplit(self.api_url)
        base = parts.path.rstrip("/") or "/v1"
        return parts._replace(path=base.removesuffix("/chat/completions") + "/chat/completions").geturl()

    @property
    def is_openai(self) -> bool:
        return urlsplit(self.api_url)[:2] == ("https", "api.openai.com")

    def key(self, secrets: Mapping[str, str]) -> str | None:
        """Return the API key for this endpoint, or None if it is to get none."""
        name = self.api_key_name or ("OPENAI_API_KEY" if self.is_openai else None)
        if name is None:
            return None
        key = (secrets.get(name) or os.environ.get(name, "")).strip()
        if not key:
            raise Refused(f"the endpoint's key {name} is not set", f"add {name}=... to .env")
        if not re.fullmatch(r"[!-~]+", key):
            raise Refused(f"{name} has a space, a line break or a non-ASCII character", "paste the key again")
        return key

    def connect(self, model: str, secrets: Mapping[str, str]) -> Endpoint:
        from rnowflow_plugins.engines.openai.endpoint import ChatEndpoint

        return ChatEndpoint(self, model, self.key(secrets))


def rnowflow_engines() -> dict[str, type[RemoteEngine]]:
    return {"openai": OpenAIEngine}
