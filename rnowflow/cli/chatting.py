"""`chat`."""

import asyncio
import json
import signal
import sys
import tempfile
from contextlib import nullcontext, suppress
from importlib import import_module
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from rnowflow.cli import terminal
from rnowflow.cli.transcript import say_message
from rnowflow.errors import EpisodeFailed, Problems, Refused, Unavailable
from rnowflow.project.load import DEMO, Project, load_project, load_settings
from rnowflow.project.rows import read_rows
from rnowflow.rollouts.conversation import Conversation
from rnowflow.runtime.inference import start_rollouts
from rnowflow.usercode.client import as_text
from rnowflow.utils.seeds import derive_seed
from rnowflow.workflows import loading

_MAX_TOKENS = 1024
_MIN_TURNS = 8
_SHOWN_OF_RESULTS = 1500
_ENDINGS = {
    "length": "The reply was cut off: raise rollout.max_tokens.",
    "context": "The context window is full. /new starts again.",
    "max_turns": "The model was still calling tools: raise rollout.max_turns.",
}


def chat(
    model: str, folder: Path | None, overrides: list[str], entry: int, system: str | None, temperature: float
) -> int:
    asyncio.run(_talk(_load(model, folder, overrides, entry), system, temperature))
    return 0


def _load(model: str, named_folder: Path | None, overrides: list[str], entry: int) -> Project:
    """With one row in place of its data, which may be large, or gone."""
    folder, stored = loading.project_for(named_folder, model)
    if stored and not folder.is_dir():
        terminal.note(
            f"note: the project {folder} is gone, so there are no tools. -d finds one that has moved.", "yellow"
        )
        folder = DEMO
    chosen = loading.choosing(model, None)
    config = load_settings(folder, chosen, stored).config
    limits = [
        "rollout.termination_policy=last_tool",
        "rollout.ignore_eos=false",
        f"rollout.max_turns={max(config.rollout.max_turns, _MIN_TURNS)}",
        f"rollout.max_tokens={max(config.rollout.max_tokens or 0, _MAX_TOKENS)}",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "row.jsonl")).write_text(json.dumps(_row(folder / config.data.train_file, entry)))
        return load_project(folder, [*chosen, *limits, *overrides], stored=stored, data_file=file, prompts=True)


def _row(file: Path, entry: int) -> dict[str, Any]:
    rows = list(islice(read_rows(file, Problems()), entry, entry + 1)) if file.is_file() else []
    if entry and not rows:
        raise Refused(f"there is no entry {entry}", "entries are counted from 0")
    row = rows[0].value if rows and isinstance(rows[0].value, dict) else {}
    kept = {key: row[key] for key in ("metadata", "docker", "docker_env") if key in row}
    if isinstance(tools := row.get("tools"), list) and all(isinstance(one, str) for one in tools):
        kept["tools"] = tools
    opening = takewhile(
        lambda one: str(one.get("role")).lower() in ("system", "developer"), row.get("messages", ())
    )
    return kept | {"messages": [*opening, {"role": "user", "content": "Hello"}]}


async def _talk(project: Project, system: str | None, temperature: float) -> None:
    entry, seed = project.train[0], project.settings.config.seed
    opening = entry.messages[:-1] if system is None else [{"role": "system", "content": system}] * bool(system)
    async with start_rollouts(project) as rollouts:
        text: str | None = "/new"
        while text == "/new":
            async with rollouts.conversation(entry, opening) as conversation:
                tools = f" Its tools: {', '.join(conversation.tools)}." if conversation.tools else ""
                terminal.note(f"/new starts again, and Ctrl-D ends.{tools}")
                while (text := _read()) not in (None, "/new", "/exit"):
                    if text:
                        seed = derive_seed(seed, "chat")
                        await _answer(conversation, text, seed, temperature)


async def _answer(conversation: Conversation, text: str, seed: int, temperature: float) -> None:
    try:
        with terminal.console().status("") if sys.stderr.isatty() else nullcontext():
            messages, ended = await conversation.answer(text, seed, temperature)
    except (ValueError, Unavailable, EpisodeFailed) as fault:
        terminal.note(f"error: {fault}. /new starts again.", "red")
        return
    for message in messages:
        say_message(message, _SHOWN_OF_RESULTS if message["role"] == "tool" else None)
    if ended in _ENDINGS:
        terminal.note(_ENDINGS[ended], "yellow")


def _read() -> str | None:
    """It blocks, since nothing else has work meanwhile. asyncio's own Ctrl-C would wait for the line's end."""
    with suppress(ImportError):
        import_module("readline")  # gives `input` its editing keys
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return as_text(input("> " if sys.stdin.isatty() else "")).strip()
    except (EOFError, KeyboardInterrupt):
        return None
    finally:
        signal.signal(signal.SIGINT, previous)
