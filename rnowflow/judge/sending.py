"""Sends a request to the judge, with retries and a concurrency limit that all processes share."""

from __future__ import annotations

import fcntl
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException
from pathlib import Path
from typing import Any, BinaryIO
from urllib import request
from urllib.parse import urlsplit

from rnowflow.judge import JudgeError, JudgeMisconfigured, JudgeUnavailable
from rnowflow.judge.faults import classify_error, unsupported_fields
from rnowflow.judge.request import Target
from rnowflow.judge.verdict import verdict_text

_MAX_OUTAGES = 3
"""This covers a brief outage. The trainer waits out a longer one, and calls the reward again."""
_MAX_BYTES = 16 * 2**20

_refused_fields: dict[tuple[str, str], set[str]] = {}
"""By URL and model, the optional fields that this process has learned not to send."""


def send(target: Target, body: dict[str, Any], deadline: float) -> str:
    """Return the text of the judge's verdict."""
    with _slot(target, deadline):
        return _post_until_answered(target, body, deadline)


@contextmanager
def _slot(target: Target, deadline: float) -> Iterator[None]:
    """Hold one of a host's request slots, which this user's processes share. A killed process frees its slots."""
    folder = Path(tempfile.gettempdir(), f"rnowflow-judge-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise JudgeMisconfigured(
            f"was not retry_after: {folder} belongs to another user", "set TMPDIR to your own"
        )
    host = folder / urlsplit(target.url).netloc
    # Only the head of the queue may take a slot, or a process that frees one would always win it back.
    with _lock_any([f"{host}.queue"], deadline):
        slot = _lock_any([f"{host}.{index}" for index in range(target.concurrency)], deadline)
    with slot:
        yield


def _lock_any(paths: Sequence[str], deadline: float) -> BinaryIO:
    while time.monotonic() < deadline:
        for path in paths:
            file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb")
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return file
            file.close()
        time.sleep(_jittered(0.03))
    raise JudgeUnavailable("was busy with other calls until the time-out; raise timeout or LLM_JUDGE_CONCURRENCY")


def _post_until_answered(target: Target, body: dict[str, Any], deadline: float) -> str:
    """Retry until the deadline after a rate limit or `Retry-After`, and a few times after other outages."""
    refused = _refused_fields.setdefault((target.url, body["model"]), set())
    outages, backoff = 0, 0.5
    while True:
        sent = _without_fields(body, refused)
        try:
            status, headers, text = _post(target, json.dumps(sent).encode(), deadline)
        except (OSError, HTTPException) as error:
            status, headers, text = 0, {}, str(error) or type(error).__name__
        if status in (400, 422) and (optional := unsupported_fields(text, sent) & {"temperature", "max_tokens"}):
            if "temperature" in optional - refused:
                print(f"The judge {body['model']} takes no temperature, so it uses its default.", file=sys.stderr)
            refused |= optional
            continue
        try:
            if 200 <= status < 300:
                return verdict_text(text, target.chat)
            raise classify_error(status, text, sent)
        except JudgeUnavailable as outage:
            retry_after = _retry_after(headers)
            outages += retry_after is None and status != 429
            wait, backoff = (retry_after or 0) + _jittered(backoff), min(2 * backoff, 16)
            if outages == _MAX_OUTAGES:
                raise
            if time.monotonic() + wait >= deadline:
                raise JudgeUnavailable(f"gave no verdict before the time-out; last, it {outage}") from None
        time.sleep(wait)


def _without_fields(body: dict[str, Any], refused: set[str]) -> dict[str, Any]:
    """Drop the refused fields. A server that refuses `max_tokens` gets the limit as `max_completion_tokens`."""
    kept = {name: value for name, value in body.items() if name not in refused}
    if "max_tokens" in refused and "max_tokens" in body:
        kept.setdefault("max_completion_tokens", body["max_tokens"])
    return kept


def _post(target: Target, body: bytes, deadline: float) -> tuple[int, Any, str]:
    # Built by hand, an opener follows no redirect and returns error statuses like any other.
    opener = request.OpenerDirector()
    parts = urlsplit(target.url)
    opener.add_handler(request.HTTPSHandler() if parts.scheme == "https" else request.HTTPHandler())
    if parts.hostname not in ("localhost", "127.0.0.1", "::1"):
        opener.add_handler(request.ProxyHandler())
    headers = {"Content-Type": "application/json", "User-Agent": "rnowflow"}
    if target.key:
        headers["Authorization"] = f"Bearer {target.key}"

    left = max(deadline - time.monotonic(), 0.001)
    with opener.open(request.Request(target.url, body, headers), timeout=left) as response:
        data = bytearray()
        while chunk := response.read1(2**16):
            data += chunk
            if len(data) > _MAX_BYTES:
                raise JudgeError(f"sent more than {_MAX_BYTES // 2**20} MiB")
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")
        if response.length:
            raise ConnectionError("the connection broke off")
        return response.status, response.headers, data.decode(errors="replace")


def _retry_after(headers: Any) -> float | None:
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    date = parsedate_tz(value)
    return max(mktime_tz(date) - time.time(), 0.0) if date else None


def _jittered(seconds: float) -> float:
    """Return 50% to 100% of `seconds`, without using `random`, which is seeded for the reward."""
    return seconds * (0.5 + os.urandom(1)[0] / 512)
