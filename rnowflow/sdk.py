"""The functions that user code calls. Like the worker, they need only Python 3.9 and its standard library."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

Function = TypeVar("Function", bound=Callable[..., Any])

_THINKING = re.compile(r"\A\s*<think>.*?(?:</think>\s*|\Z)", re.DOTALL)

_deadline = math.inf


class Unavailable(Exception):
    """Infrastructure is down, such as an engine, the Docker daemon or a service that a reward or tool calls.

    The work is tried again for long enough to outlast a restart, and the episode is then left out and counted.
    Raise it only for what no reply could have caused. Any other exception in a reward counts against the episode.
    """


@dataclass
class RewardArgs:
    """The entry's `metadata` and `variables`, and the project's `.env`."""

    metadata: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, Any] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass
class ToolArgs:
    """The entry's `metadata`, for a tool that declares a parameter of this type. The model doesn't see it."""

    metadata: dict[str, Any] = field(default_factory=dict)


@overload
def reward(function: Function, /) -> Function: ...
@overload
def reward(
    *,
    precondition: bool = False,
    sandbox: bool = False,
    timeout: float | None = None,
    weight: float = 1.0,
    decides_pass: bool | None = None,
) -> Callable[[Function], Function]: ...
def reward(
    function: Function | None = None,
    /,
    *,
    precondition: bool = False,
    sandbox: bool = False,
    timeout: float | None = None,
    weight: float = 1.0,
    decides_pass: bool | None = None,
) -> Function | Callable[[Function], Function]:
    """Mark a sync or async `(args, messages) -> float` as a reward that entries can name.

    A `precondition` that scores 0 makes the episode's total 0. `timeout` is in seconds. The total counts the score
    `weight` times, so a weight of 0 only logs it. If any of an entry's rewards has `decides_pass`, those alone
    decide whether an episode passes; one with `decides_pass=False` never does.
    """
    if not (isinstance(weight, (int, float)) and math.isfinite(weight)):
        raise ValueError(f"@reward's weight must be a finite number, not {weight!r}")
    if decides_pass not in (True, False, None):
        raise ValueError(f"@reward's decides_pass must be True or False, not {decides_pass!r}")
    flags = {"precondition": bool(precondition), "sandbox": bool(sandbox), "decides_pass": decides_pass}
    mark = _marker("reward", timeout, weight=weight, **flags)
    return mark if function is None else mark(function)


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(*, sandbox: bool = False, timeout: float | None = None) -> Callable[[Function], Function]: ...
def tool(
    function: Function | None = None, /, *, sandbox: bool = False, timeout: float | None = None
) -> Function | Callable[[Function], Function]:
    """Mark a sync or async function as a tool. Its type hints and docstring describe it to the model.

    With `sandbox` it runs in the episode's own sandbox. `timeout` is in seconds.
    """
    mark = _marker("tool", timeout, sandbox=bool(sandbox))
    return mark if function is None else mark(function)


def _marker(kind: str, timeout: float | None, **options: Any) -> Callable[[Any], Any]:
    if timeout is not None and not (isinstance(timeout, (int, float)) and timeout > 0):
        raise ValueError(f"@{kind}'s timeout must be a number of seconds above 0, not {timeout!r}")

    def mark(function: Any) -> Any:
        vars(function)[f"rnowflow_{kind}"] = {"timeout": timeout, **options}
        return function

    return mark


def seconds_left() -> float:
    """How long the reward or tool that is running has until its time limit. Outside one, it is infinite."""
    return _deadline - time.monotonic()


def start_countdown(seconds: float) -> None:
    """The worker calls this before each reward or tool."""
    global _deadline  # a worker runs one call at a time, whatever threads that call starts
    _deadline = time.monotonic() + seconds


def get_response(messages: Sequence[Mapping[str, Any]]) -> str:
    """The text of the last assistant message without its thinking, or "" if there is none."""
    for message in reversed(messages):
        if message.get("role") == "assistant":
            return _THINKING.sub("", text_of(message.get("content")))
    return ""


def text_of(content: str | Sequence[Mapping[str, Any]] | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(part["text"] for part in content if part.get("type") == "text")
