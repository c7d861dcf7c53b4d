"""The functions that user code calls. Like the worker, they need only Python 3.9 and its standard library."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

Function = TypeVar("Function", bound=Callable[..., Any])

_THINKING = re.compile(r"\A\s*<think>.*?(?:</think>\s*|\Z)", re.DOTALL)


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
    *, precondition: bool = False, sandbox: bool = False, timeout: float | None = None
) -> Callable[[Function], Function]: ...
def reward(
    function: Function | None = None,
    /,
    *,
    precondition: bool = False,
    sandbox: bool = False,
    timeout: float | None = None,
) -> Function | Callable[[Function], Function]:
    """Mark a sync or async `(args, messages) -> float` as a reward that entries can name.

    A `precondition` that scores 0 makes the episode's total 0. `timeout` is in seconds.
    """
    mark = _marker("reward", timeout, precondition=precondition, sandbox=sandbox)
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
    mark = _marker("tool", timeout, sandbox=sandbox)
    return mark if function is None else mark(function)


def _marker(kind: str, timeout: float | None, **flags: bool) -> Callable[[Any], Any]:
    if timeout is not None and not (isinstance(timeout, (int, float)) and timeout > 0):
        raise ValueError(f"@{kind}'s timeout must be a number of seconds above 0, not {timeout!r}")

    def mark(function: Any) -> Any:
        vars(function)[f"rnowflow_{kind}"] = {"timeout": timeout} | {name: bool(on) for name, on in flags.items()}
        return function

    return mark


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
