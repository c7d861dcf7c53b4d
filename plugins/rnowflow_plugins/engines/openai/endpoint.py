"""Sends chat requests: a bounded number at once, again after an outage, and in the dialect that a server takes."""

import asyncio
import json
import logging
import random
import re
import time
from dataclasses import replace
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2

from rnowflow.api import ChatRequest, Endpoint, EpisodeFailed, Refused, Reply, Unavailable
from rnowflow_plugins.engines.openai import OpenAIEngine
from rnowflow_plugins.engines.openai.messages import from_wire, prefill_of, to_wire

log = logging.getLogger(__name__)
logging.getLogger("httpx2").setLevel(logging.WARNING)  # below that it logs URLs, which may carry a key

MAX_OUTAGES = 6
FIRST_BACKOFF = 0.5
PROBE_SECONDS = 60

_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
_UNKNOWN = re.compile(
    r"support|unknown|unrecogni[sz]ed|unexpected|not permitted|not allowed|extra|deprecated", re.IGNORECASE
)


class _Outage(Exception):
    def __init__(self, cause: str, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class ChatEndpoint(Endpoint):
    def __init__(self, settings: OpenAIEngine, model: str, key: str | None) -> None:
        self._settings, self._model = settings, model
        url = urlsplit(settings.url)
        self._label = f"the endpoint {settings.url.partition('?')[0]}"
        self._keys = list(filter(None, [key, *(value for _, value in parse_qsl(url.query) if len(value) >= 8)]))
        self._slots = asyncio.Semaphore(settings.max_requests)
        self._last_answered: ChatRequest | None = None
        self._refused_fields = {"max_tokens", "reasoning_content"} if settings.is_openai else set()
        self._http = httpx2.AsyncClient(
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx2.Timeout(None, connect=30),
            limits=httpx2.Limits(max_connections=None),
            verify=url.scheme != "http",  # plain HTTP has no use for the certificates, which are slow to load
            trust_env=url.hostname not in ("localhost", "127.0.0.1", "::1"),
        )

    async def respond(self, request: ChatRequest) -> Reply:
        # A request keeps its slot while it backs off, which is what eases the load on the server.
        async with self._slots:
            return await self._persist(request)

    async def close(self) -> None:
        await self._http.aclose()

    async def _persist(self, request: ChatRequest) -> Reply:
        """A server that asks for patience gets it until the deadline. One that is just down gets a few tries."""
        deadline = time.monotonic() + self._settings.request_timeout
        outages, backoff = 0, FIRST_BACKOFF
        while True:
            try:
                return await self._attempt(request)
            except _Outage as outage:
                outages += outage.retry_after is None
                wait = (outage.retry_after or 0) + backoff * random.SystemRandom().uniform(0.5, 1)
                if outages == MAX_OUTAGES or time.monotonic() + wait >= deadline:
                    raise Unavailable(f"{self._label} {outage}") from None
                log.debug("Trying again in %.1f s: %s %s", wait, self._label, outage)
            await asyncio.sleep(wait)
            backoff = min(2 * backoff, 16)

    async def _attempt(self, request: ChatRequest) -> Reply:
        """Ask once. A reply that takes too long is the model's doing, unless the host answers nothing at all."""
        started, seconds = time.monotonic(), self._settings.request_timeout
        try:
            async with asyncio.timeout(min(seconds, request.time_limit)):
                reply = await self._ask(request)
        except TimeoutError:
            if request.time_limit <= seconds:
                raise
            fault = f"gave no reply within rollout.request_timeout, {seconds:g} s"
            if await self._is_answering(self._last_answered or request):
                raise EpisodeFailed("request_timeout", f"{self._label} is up, but {fault}") from None
            raise _Outage(fault) from None
        self._last_answered = request
        return replace(reply, seconds=time.monotonic() - started)

    async def _is_answering(self, request: ChatRequest) -> bool:
        """Whether the host gives one token now. It may have gone down since it answered others."""
        try:
            async with asyncio.timeout(min(self._settings.request_timeout, PROBE_SECONDS)):
                await self._ask(replace(request, max_tokens=1))
        except (TimeoutError, _Outage):
            return False
        except ValueError:  # a rejection is an answer too: some models can't stop after one token
            pass
        return True

    async def _ask(self, request: ChatRequest) -> Reply:
        refused = frozenset(self._refused_fields)
        body = self._body(request)
        try:
            response = await self._http.post(self._settings.url, content=json.dumps(body))
        except httpx2.RequestError as error:
            raise _Outage(f"gave no answer: {self._scrubbed(str(error)) or type(error).__name__}") from None
        if response.is_success:
            try:
                return from_wire(response.json(), prefill_of(request.messages))
            except (ValueError, LookupError, TypeError, AttributeError):
                raise _Outage(f"sent no chat completion: {self._scrubbed(response.text)}") from None
        if response.status_code in (400, 422) and self._adapt(body, _complaint(response), refused):
            return await self._ask(request)
        raise self._error(response, body)

    def _body(self, request: ChatRequest) -> dict[str, Any]:
        refused = self._refused_fields
        body = {
            "model": self._model,
            "messages": to_wire(request.messages, with_reasoning="reasoning_content" not in refused),
            "tools": list(request.tools) or None,
            "max_completion_tokens" if "max_tokens" in refused else "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed % 2**31,
            "reasoning_effort": "none" if request.reasoning_mode == "disabled" else request.reasoning_mode,
        }
        if prefill_of(request.messages) is not None:
            body |= _CONTINUE
        body = {name: value for name, value in body.items() if name not in refused} | self._settings.request_fields
        return {name: value for name, value in body.items() if value is not None}

    def _adapt(self, body: dict[str, Any], complaint: str, refused: frozenset[str]) -> bool:
        """Stop sending the optional fields that a server says it doesn't know, if there are any."""
        optional = {"max_tokens", "temperature", "seed"} & (body.keys() - self._settings.request_fields.keys())
        if any("reasoning_content" in message for message in body["messages"]):
            optional.add("reasoning_content")
        named = {name for name in optional - refused if _is_unknown(name, complaint)}
        if "temperature" in named - self._refused_fields:
            log.warning("%s takes no temperature, so it samples at its own.", self._model)
        self._refused_fields |= named
        return bool(named)

    def _error(self, response: httpx2.Response, body: dict[str, Any]) -> Exception:
        status, complaint = response.status_code, _complaint(response)
        fault = f"answered {status}: {self._scrubbed(complaint)}"
        if status == 402 or "insufficient_quota" in response.text:
            fix = "add credit to the account"
        elif status in (408, 409, 429) or status >= 500:
            return _Outage(fault, _retry_after(response))
        elif status in (401, 403):
            name = self._settings.api_key_name
            unnamed = "check the key: rollout.api_key_name names the variable that holds it"
            fix = f"check the key in {name}" if name else unnamed
        elif (
            status in (404, 405)
            or status < 400
            or re.search(r"model_not_found|invalid model", response.text, re.IGNORECASE)
        ):
            fix = "check the model's name and rollout.api_url; redirects are not followed"
        elif "reasoning_effort" in body and "reasoning_effort" in complaint:
            fix = "change or remove rollout.reasoning_mode"
        elif any(_is_unknown(name, complaint) for name in _CONTINUE if name in body):
            fix = "end each row with a user's message, since this endpoint can't continue the assistant's"
        elif any(_is_unknown(name, complaint) for name in self._settings.request_fields):
            fix = "correct rollout.request_fields"
        else:
            return ValueError(f"{self._label} {fault}")
        return Refused(f"{self._label} {fault}", fix)

    def _scrubbed(self, text: str) -> str:
        for key in self._keys:
            text = text.replace(key, "<key>")
        return text[:1000]


def _is_unknown(field: str, complaint: str) -> bool:
    return bool(re.search(rf"\b{re.escape(field)}\b", complaint) and _UNKNOWN.search(complaint))


def _complaint(response: httpx2.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return response.text


def _retry_after(response: httpx2.Response) -> float | None:
    """In seconds, or None if the server is simply down."""
    value = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    if date := parsedate_tz(value):
        return max(mktime_tz(date) - time.time(), 0.0)
    return 0.0 if response.status_code == 429 else None
