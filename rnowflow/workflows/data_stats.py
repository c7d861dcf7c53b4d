"""What a project's rows look like to its model."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any

from rnowflow.interfaces import ChatFormat
from rnowflow.project.dataset import Dataset
from rnowflow.project.images import inline_images
from rnowflow.project.load import Project
from rnowflow.project.splits import task_key
from rnowflow.rollouts.demonstrations import Demonstrations
from rnowflow.runtime.rollouts import make_demonstrations
from rnowflow.types import Entry

Counting = Callable[[str, int], AbstractContextManager[Callable[[], None]]]

_MOST_MEASURED = 5000
_LINES_LISTED = 10
_QUANTILES = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}


def data_stats(project: Project, counting: Counting) -> dict[str, Any]:
    """Only the tokenizer is loaded. Lengths are of a sample, and duplicates of all rows."""
    config = project.settings.config
    chat = project.load_format(datetime.now())
    report: dict[str, Any] = {"held_out": None, "overlap": _listed([])}
    trained: set[int] = set()
    for side, data in zip(("train", "held_out"), project.data, strict=False):
        seen: set[int] = set()
        repeats, shared = [], []
        for entry in data:
            key = task_key(entry, project.tools)
            repeats += [entry.line] if key in seen else []
            shared += [entry.line] if key in trained else []
            seen.add(key)
        sample = data.at_most(_MOST_MEASURED, config.seed)
        with counting(f"Measuring {data.file}", len(sample)) as advance:
            lengths = asyncio.run(_lengths(project, chat, sample, advance))
        report[side] = {
            "file": data.file,
            "rows": len(data),
            "measured": len(sample),
            "duplicates": _listed(repeats),
        } | lengths
        report["overlap"], trained = _listed(shared), seen
    return report


async def _lengths(
    project: Project, chat: ChatFormat, data: Dataset, advance: Callable[[], None]
) -> dict[str, Any]:
    context, unbounded = (
        project.settings.config.rollout.max_context_window,
        make_demonstrations(project, chat, 2**62),
    )
    columns: dict[str, list[int]] = {}
    too_long = []
    for entry in data:
        try:
            counts = await _taught(unbounded, entry) if project.supervised else _prompt(project, chat, entry)
        except ValueError:
            counts = {}
        for name, count in counts.items():
            columns.setdefault(name, []).append(count)
        if (
            not counts
            or counts.get("prompt", 0) >= context
            or (entry.text is None and counts.get("row", 0) > context)
        ):
            too_long.append(entry.line)
        advance()
    return {
        "tokens": {name: _spread(sorted(counts)) for name, counts in columns.items()},
        "too_long": _listed(too_long),
    }


def _prompt(project: Project, chat: ChatFormat, entry: Entry) -> dict[str, int]:
    schemas = project.tools.schemas(entry.tools)
    counts = {"prompt": len(chat.render(inline_images(entry.messages, project.folder), schemas))}
    answer = entry.metadata.get("answer")
    return counts | ({} if answer is None else {"answer": len(chat.encode(str(answer)))})


async def _taught(demonstrations: Demonstrations, entry: Entry) -> dict[str, int]:
    (episode,) = (await demonstrations.group(entry)).episodes
    if episode.error:
        raise ValueError(episode.error)
    return {"row": max(len(segment.tokens) for segment in episode.segments), "taught": episode.length}


def _spread(ordered: list[int]) -> dict[str, int]:
    return {name: ordered[round(share * (len(ordered) - 1))] for name, share in _QUANTILES.items()}


def _listed(lines: Iterable[int]) -> dict[str, Any]:
    lines = list(lines)
    return {"count": len(lines), "lines": lines[:_LINES_LISTED]}
