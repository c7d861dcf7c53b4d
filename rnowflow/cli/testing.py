"""`test`: plays a few episodes, shows each turn, and saves them."""

import asyncio
import json
import logging
import secrets
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from rnowflow.cli import terminal
from rnowflow.cli.progress import TerminalDisplay
from rnowflow.cli.transcript import say_message, say_part
from rnowflow.errors import Refused
from rnowflow.interfaces import RemoteEngine
from rnowflow.project.load import DEMO, Project
from rnowflow.rollouts.records import outcome_of
from rnowflow.runs.sources import ModelSource
from rnowflow.runtime.inference import start_rollouts
from rnowflow.types import Entry, Episode, Group
from rnowflow.utils.redaction import redact
from rnowflow.utils.tasks import for_each
from rnowflow.utils.textfiles import display_path

log = logging.getLogger(__name__)

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SMALL_PARAMETERS = 1e9
_IN_FLIGHT = 64
_SHOWN_CHARACTERS = 1500


def with_small_model(project: Project) -> Project:
    """The project's own model if it is on this machine or small, since a test should not download gigabytes."""
    own = project.models[0]
    if (
        isinstance(project.settings.engine, RemoteEngine)
        or own.adapter
        or Path(own.base).is_dir()
        or _is_small(project)
    ):
        return replace(project, models=[own])
    log.warning("%s stands in for %s. To test another model, add --model.", SMALL_MODEL, own.path)
    return replace(project, models=[ModelSource(SMALL_MODEL)])


def try_project(project: Project, listed: Sequence[str], every: bool, rollouts: int, as_json: bool) -> int:
    if project.supervised:
        raise Refused(
            f"dataset_type {project.dataset_type} has no episodes to play",
            "use `rnowflow check` or `rnowflow eval`",
        )
    if every and listed:
        raise Refused("--all and --entry both choose entries", "keep one of them")
    rows = project.train
    indices = range(rows.rows_in_file) if every else _indices(listed, rows.rows_in_file)
    if indices:
        entries, size = [rows.row(index) for index in indices], rollouts
    else:
        entries = list(rows.at_most(rollouts, project.settings.config.seed))
        size = -(-rollouts // len(entries))

    folder = (Path() if project.folder == DEMO else project.folder) / "rollouts"
    groups = asyncio.run(_play(project, entries, size))
    episodes = [(group.entry, episode) for group in groups for episode in group.episodes]
    episodes = episodes if indices else episodes[:rollouts]
    if as_json:
        terminal.say_json([_result(entry, episode) for entry, episode in episodes])
    else:
        for entry, episode in episodes:
            _show(rows.file, entry, episode)
    _save(folder, episodes)

    terminal.note(f"\n{_summary([episode for _, episode in episodes])} They are saved in {display_path(folder)}.")
    return 0 if any(episode.scored for _, episode in episodes) else 1


def _summary(episodes: Sequence[Episode]) -> str:
    totals = [episode.reward for episode in episodes if episode.error is None]
    failed, left_out = sum(episode.failure is not None for episode in episodes), len(episodes) - len(totals)
    parts = [f"{len(totals) - failed} of {len(episodes)} rollouts were scored"]
    parts += [f"{count} {what}" for what, count in {"failed": failed, "left out": left_out}.items() if count]
    if totals:
        parts.append(f"mean total {sum(totals) / len(totals):.3g}")
    return ", ".join(parts) + "."


def _is_small(project: Project) -> bool:
    try:
        return project.settings.model.count_parameters(project.models[0].base) < _SMALL_PARAMETERS
    except Refused:
        return False


def _indices(listed: Sequence[str], count: int) -> list[int]:
    words = [word.strip() for some in listed for word in some.split(",") if word.strip()]
    for word in words:
        if not (word.isdecimal() and int(word) < count):
            raise Refused(f"there is no entry {word}", f"entries are numbered from 0 to {count - 1}")
    return list(dict.fromkeys(map(int, words)))


async def _play(project: Project, entries: Sequence[Entry], size: int) -> list[Group]:
    groups: dict[int, Group] = {}
    async with start_rollouts(project) as rollouts:
        with TerminalDisplay().counting("Playing", len(entries)) as advance:

            async def play(entry: Entry) -> None:
                groups[entry.index] = await rollouts.group(
                    entry, size, "test", project.settings.config.rollout.temperature
                )
                advance()

            await for_each(entries, play, _IN_FLIGHT)
    return [groups[entry.index] for entry in entries]


def _result(entry: Entry, episode: Episode) -> dict[str, Any]:
    return {
        "entry": entry.index,
        "messages": episode.messages,
        "rewards": episode.scores,
        "total": episode.reward if episode.error is None else None,
        **outcome_of(episode),
        "ended": episode.ended,
        "calls": [vars(call) for call in episode.calls],
    }


def _save(folder: Path, episodes: Sequence[tuple[Entry, Episode]]) -> None:
    folder.mkdir(exist_ok=True)
    stamp = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    for number, (entry, episode) in enumerate(episodes):
        result = _result(entry, episode)
        saved = {
            "completed": episode.scored,
            "metadata": entry.metadata,
            "conversation": result.pop("messages"),
        }
        (folder / f"{stamp}-{number:04d}.json").write_text(
            json.dumps(redact(saved | result), indent=2), encoding="utf-8"
        )


def _show(file: str, entry: Entry, episode: Episode) -> None:
    turns = f"{episode.turns} turn{'' if episode.turns == 1 else 's'}"
    terminal.say(f"\nEntry {entry.index} ({file}:{entry.line}), {turns}, ended by {episode.ended}")
    for message in episode.messages:
        say_message(message, _SHOWN_CHARACTERS)
    if episode.error:
        say_part("left out", episode.error, _SHOWN_CHARACTERS)
    elif episode.failure:
        say_part("failed", str(episode.failure), _SHOWN_CHARACTERS)
    elif episode.scores:
        scores = ", ".join(f"{name} {score:zg}" for name, score in episode.scores.items())
        deciders = ", ".join(episode.deciders or ["no reward"])
        verdict = f"{'passes' if episode.passed else 'does not pass'}, as decided by {deciders}"
        say_part("rewards", f"{scores}; total {episode.reward:g}; {verdict}")
