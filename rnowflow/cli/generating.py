"""`generate`: a teacher's episodes as SFT data."""

import asyncio
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rnowflow.cli import terminal
from rnowflow.cli.progress import TerminalDisplay
from rnowflow.errors import Failed, Refused
from rnowflow.evaluation.results import keyed
from rnowflow.project.load import Project
from rnowflow.rollouts.failures import FailureTally
from rnowflow.runs import atomic
from rnowflow.runs.journal import CachingEndpoint, Journal, key_of, open_journal
from rnowflow.runtime.inference import start_rollouts
from rnowflow.runtime.rollouts import make_rubric
from rnowflow.types import Entry, Episode
from rnowflow.utils.tasks import for_each
from rnowflow.utils.textfiles import display_path

log = logging.getLogger(__name__)

_IN_FLIGHT = 128
_MOST_UNSCORED_IN_A_ROW = 2 * _IN_FLIGHT
# What changes a teacher's replies. Limits on time and on concurrency don't, so they may be mended between runs.
_REPLY_KEYS = ("api_url", "request_fields")
_WEIGHING_KEYS = ("weights", "pass_on")
_EPISODE_KEYS = (
    "max_tokens",
    "temperature",
    "max_context_window",
    "reasoning_mode",
    "include_thinking",
    "max_turns",
    "termination_policy",
    "max_tool_response",
    "tool_format",
)


def with_teacher(project: Project) -> Project:
    if project.teacher is None:
        raise Refused("no teacher is named", "add --model, or set teacher.path")
    return replace(project, models=[project.teacher])


def generate(project: Project, output: Path, rollouts: int, threshold: float, as_json: bool) -> int:
    journal_file = output.with_name(f"{output.name}.journal")
    foreign = Refused(
        "exists, and was not written by this command", "choose another --output", display_path(output)
    )
    if output.exists() and not journal_file.exists():
        raise foreign
    output.parent.mkdir(parents=True, exist_ok=True)
    with open_journal(journal_file) as journal:
        if output.exists() and _digest(output) not in journal:
            raise foreign
        job = _Job(project, journal, rollouts)
        try:
            asyncio.run(job.play_what_is_missing())
        except KeyboardInterrupt:
            terminal.note("Stopped. The same command goes on from here.")
            raise
        tally: Counter[str] = Counter()
        rows, staged = job.kept(threshold, tally), output.with_name(f".{output.name}.new")
        atomic.write_lines(staged, (json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
        if tally["kept"]:
            journal[_digest(staged)] = "an output"
            staged.replace(output)
        staged.unlink(missing_ok=True)

    report = {
        key: tally[key] for key in ("kept", "below_threshold", "unfinished", "duplicates", "failed", "errors")
    }
    if as_json:
        terminal.say_json({"output": str(output), **report})
    else:
        dropped = ", ".join(
            f"{count:,} {why.replace('_', ' ')}" for why, count in report.items() if count and why != "kept"
        )
        terminal.say(
            f"Kept {tally['kept']:,} of {tally.total():,} episodes"
            + (f" in {display_path(output)}" if tally["kept"] else ", so nothing was written")
            + f" ({dropped})" * bool(dropped)
        )
    if tally["failed"] or tally["errors"]:
        terminal.note("The same command tries again those that failed or had errors, and only those.")
    return 0 if tally["kept"] else 1


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


@dataclass
class _Job:
    """Plays the attempts that the journal lacks, and picks from the journal the episodes to keep."""

    project: Project
    journal: Journal
    rollouts: int

    def __post_init__(self) -> None:
        resolved, project = self.project.settings.resolved(), self.project
        self._teacher = key_of(project.model.path, [resolved["rollout"].get(key) for key in _REPLY_KEYS])
        settings = [resolved["rollout"][key] for key in _EPISODE_KEYS]
        # Settings that are unset stay out of the key, so that a journal outlives their being added to the config.
        settings += filter(None, [resolved["rollout"]["thinking_tokens"]])
        reward = {key: value for key, value in resolved["reward"].items() if value or key not in _WEIGHING_KEYS}
        self._setting = key_of(self._teacher, project.code, settings, reward, resolved["seed"])
        self._tally, self._any_scored, self._unscored_in_a_row = FailureTally(), False, 0
        self._failed: set[str] = set()

    async def play_what_is_missing(self) -> None:
        def missing() -> Iterator[tuple[Entry, str]]:
            attempts = ((entry, label) for entry, labels in self._attempts() for label in labels)
            return (one for one in attempts if self._key(one[1]) not in self.journal)

        total, count = len(self.project.train) * self.rollouts, sum(1 for _ in missing())
        if count < total:
            self._any_scored = True
            log.info("%s of %s episodes are in the journal already.", f"{total - count:,}", f"{total:,}")
        if not count:
            return
        temperature = self.project.settings.config.rollout.temperature
        async with start_rollouts(self.project, partial(CachingEndpoint, self.journal, self._teacher)) as rollouts:
            with TerminalDisplay().counting("Generating", total, done=total - count) as advance:

                async def play(task: tuple[Entry, str]) -> None:
                    entry, label = task
                    (episode,) = (await rollouts.group(replace(entry, index=0), 1, label, temperature)).episodes
                    self._record(entry, label, episode)
                    advance()

                await for_each(missing(), play, min(_IN_FLIGHT, count))

    def kept(self, threshold: float, tally: Counter[str]) -> Iterator[dict[str, Any]]:
        """In the prompts' order. An episode that didn't end on a whole reply would teach a model not to finish."""
        rubric = make_rubric(self.project)
        keys = (self._key(label) for _, labels in self._attempts() for label in labels)
        penalties = rubric.penalties(self.journal[key]["scores"] for key in keys if key in self.journal)
        rubric.warn_of_guesses(penalties)
        for _, labels in self._attempts():
            seen = set()
            for key in map(self._key, labels):
                done = self.journal[key] if key in self.journal else None  # noqa: SIM401
                if done is None:
                    tally["failed" if key in self._failed else "errors"] += 1
                elif done["ended"] != "stop":
                    tally["unfinished"] += 1
                elif any(
                    done["scores"][name] < threshold
                    for name in rubric.deciders(done["scores"], penalties) or done["scores"]
                ):
                    tally["below_threshold"] += 1
                elif (said := _wording(done["row"])) in seen:
                    tally["duplicates"] += 1
                else:
                    tally["kept"] += 1
                    seen.add(said)
                    yield done["row"]

    def _record(self, entry: Entry, label: str, episode: Episode) -> None:
        """Only a scored episode is journaled, so the same command tries the others again."""
        place = f"{self.project.train.file}:{entry.line}"
        self._tally.add(episode, place)
        if episode.error is None and episode.failure is None:
            self._any_scored, self._unscored_in_a_row = True, 0
            self.journal[self._key(label)] = {
                "ended": episode.ended,
                "scores": episode.scores,
                "row": _row(entry, episode),
            }
            return
        if episode.failure:
            self._failed.add(self._key(label))
        # Once some episode has been scored, the rewards work, and only an outage is a reason to stop.
        if episode.ended == "unavailable" or not self._any_scored:
            self._unscored_in_a_row += 1
        if self._unscored_in_a_row >= _MOST_UNSCORED_IN_A_ROW:
            cause = f"{place}: {episode.error or episode.failure}"
            raise Failed(f"{self._unscored_in_a_row} episodes in a row could not be scored. The last:\n{cause}")

    def _attempts(self) -> Iterator[tuple[Entry, list[str]]]:
        """A label seeds an attempt. It derives from what the entry says, so rows may be added and removed."""
        for key, entry in keyed(self.project.train):
            yield entry, [f"generate {key} {attempt}" for attempt in range(self.rollouts)]

    def _key(self, label: str) -> str:
        return key_of(self._setting, label)


def _row(entry: Entry, episode: Episode) -> dict[str, Any]:
    """The prompt's own assistant turns, and the teacher's turns with an invalid call, are context only."""
    calls, messages = iter(episode.calls), []
    prompt_length = len(entry.messages) - (episode.prefill is not None)
    for at, message in enumerate(episode.messages):
        is_sampled = at >= prompt_length
        outcomes = [next(calls).outcome for _ in message.get("tool_calls") or ()] if is_sampled else []
        untaught = message["role"] == "assistant" and (not is_sampled or "invalid" in outcomes)
        messages.append(message | {"weight": 0} if untaught else message)
    return {"messages": messages, "tools": episode.tools, "metadata": entry.metadata}


def _wording(row: dict[str, Any]) -> str:
    """Endpoints give every call a fresh id, which makes no episode a different one."""
    return key_of(
        [
            (
                one.get("content"),
                one.get("reasoning_content"),
                [call["function"] for call in one.get("tool_calls") or ()],
            )
            for one in row["messages"]
        ]
    )
