"""An `openai` SDK client that sends an endpoint only what the config names."""

import json
import logging
from typing import Any
from urllib.parse import urlsplit

import httpx2
from openai import AsyncOpenAI, Omit, omit

logging.getLogger("httpx2").setLevel(logging.WARNING)  # lower levels log URLs, which may hold a key

_TIMEOUT = httpx2.Timeout(None, connect=30)  # the caller limits the whole request


class ChatClient(AsyncOpenAI):
    """A client of one `/chat/completions` URL, which makes exactly one request for each call.

    By default the SDK sends any host the key, organization, project and headers of the `OPENAI_*` variables, and a
    description of this machine. It also follows redirects and retries. This client does none of that.
    """

    def __init__(self, url: str, key: str | None) -> None:
        parts = urlsplit(url)
        http_client = httpx2.AsyncClient(
            limits=httpx2.Limits(max_connections=None),
            verify=parts.scheme != "http",  # plain HTTP needs no certificates, which are slow to load
            trust_env=parts.hostname not in ("localhost", "127.0.0.1", "::1"),
        )
        # The SDK insists on a key. The placeholder is never sent, since `_headers` sets or omits Authorization.
        super().__init__(
            api_key=key or "none", base_url=url, max_retries=0, timeout=_TIMEOUT, http_client=http_client
        )
        self._url = url
        self._headers: dict[str, str | Omit] = {
            "Authorization": f"Bearer {key}" if key else omit,
            "X-Stainless-Retry-Count": omit,
        }

    @property
    def default_headers(self) -> dict[str, str | Omit]:
        return {"Accept": "application/json", "Content-Type": "application/json"}

    async def complete(self, body: dict[str, Any]) -> httpx2.Response:
        """Send a request, and return the raw response. Raises the SDK's APIConnectionError or APIStatusError."""
        # `chat.completions.create` would re-encode the URL's query and fail on a lone surrogate in a message.
        content = json.dumps(body).encode()
        return await self.post(
            self._url, cast_to=httpx2.Response, content=content, options={"headers": self._headers}
        )
