"""`data convert`."""

import json
import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rnowflow.cli import terminal, transcript
from rnowflow.cli.progress import TerminalDisplay
from rnowflow.data.columns import Columns, folded
from rnowflow.data.convert import Converted, Target
from rnowflow.data.sources import Source
from rnowflow.errors import Problems, Refused, suggest
from rnowflow.project.functions import names_as_written
from rnowflow.project.secrets import load_secrets
from rnowflow.runs import atomic
from rnowflow.runs.sources import CONFIG_NAMES
from rnowflow.utils.textfiles import display_path
from rnowflow.utils.yamlfiles import read_yaml
from rnowflow.workflows.templating import is_sample_data

log = logging.getLogger(__name__)

Side = Callable[[int, int], bool]
"""Tells from a row's position and key whether it belongs in a file."""

_CHARACTERS_SHOWN = 2000


def target_in(
    folder: Path, purpose: str | None, system: str | None, rewards: list[str] | None, image_folder: Path | None
) -> Target:
    """Describe the rows to write. What is not given is taken from the project in `folder`, if there is one."""
    config = next((read_yaml(folder / name).values for name in CONFIG_NAMES if (folder / name).is_file()), {})
    purpose = purpose or str(config.get("dataset_type") or ("rl" if rewards else "sft")).strip().lower()
    if rewards and purpose in ("sft", "midtrain"):
        raise Refused(f"--reward has no effect on {purpose} rows", "add --for rl, or remove it")
    reward = config["reward"] if isinstance(config.get("reward"), dict) else {"name": config.get("reward")}
    if rewards is None:
        rewards = (
            (names_as_written(folder, "reward") or None) if purpose == "rl" and not reward.get("name") else []
        )
    configured = reward.get("name") if reward.get("field", "answer") == "answer" else None
    data = config["data"] if isinstance(config.get("data"), dict) else {}
    train_file, eval_file = (str(data.get(f"{side}_file") or f"{side}.jsonl") for side in ("train", "eval"))
    unread = data.get("val_split") or data.get("eval_file") is False
    return Target(
        folder, purpose, rewards, system, train_file, None if unread else eval_file, configured, image_folder
    )


def convert(
    source: Source,
    columns: Columns,
    target: Target,
    held_out: float | None,
    *,
    eval_split: str | None,
    skip_bad: bool,
    force: bool,
    as_json: bool,
) -> int:
    _check_flags(source, columns, target, held_out, eval_split)
    files = [target.folder / name for name in (target.train_file, target.eval_file) if name]
    for file in filter(Path.exists, files):
        if file.resolve() == source.path.resolve():
            raise Refused("is the source too", "choose another --output", display_path(file))
        if not (force or is_sample_data(file)):
            raise Refused(
                "exists already", "choose another --output, or add --force to replace it", display_path(file)
            )
    load_secrets(target.folder, Problems())  # for its HF_TOKEN

    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n") as spool:
        converted = Converted(spool, columns, target)
        _read(converted, source, skip_bad)
        sides = _with_split(converted, source, eval_split, skip_bad) if eval_split else _split(converted, held_out)
        counts = [sum(side(position, key) for position, key in enumerate(converted.keys)) for side in sides]
        if not counts[0]:
            raise Refused("every training prompt is also in --eval-split", "name another split", source.name)
        for file, side, count in zip(files, sides, counts, strict=False):
            file.parent.mkdir(parents=True, exist_ok=True)
            if count:
                atomic.write_lines(
                    file, (json.dumps(row, ensure_ascii=False) + "\n" for row in converted.rows(side))
                )
            else:
                file.unlink(missing_ok=True)
        example = next(converted.rows(sides[0]))

    _warn(converted, len(converted.keys) - sum(counts))
    shape = converted.shapes.most_common(1)[0][0]
    if as_json:
        terminal.say_json(
            {"format": shape, "dataset_type": target.dataset_type, "train": counts[0], "held_out": counts[1]}
            | {"skipped": len(converted.problems), "rejected": converted.rejected, "example": example}
            | {"columns": {name: role or None for name, role in converted.roles.items()}}
        )
        return 0
    rewards = example.get("rewards") or [target.configured_reward] * (target.dataset_type == "rl")
    scored = f", scored by {', '.join(filter(None, rewards))}" if any(rewards) else ""
    terminal.say(f"Read {source.name} as {shape}, for {target.dataset_type}{scored}.")
    for role in dict.fromkeys(filter(None, converted.roles.values())):
        transcript.say_part(
            role, ", ".join(name for name in converted.roles if converted.roles[name] == role), 300
        )
    terminal.say(
        f"Wrote {counts[0]:,} rows to {display_path(files[0])}"
        + (f" and {counts[1]:,} to {display_path(files[1])}." if counts[1] else ".")
    )
    _say_example(example, target.dataset_type)
    return 0


def _check_flags(
    source: Source, columns: Columns, target: Target, held_out: float | None, eval_split: str | None
) -> None:
    if target.eval_file is None and (held_out or eval_split):
        cause = "the project's data.val_split or data.eval_file rules out an eval.jsonl"
        raise Refused(cause, f"remove {'--eval-split' if eval_split else '--held-out'}")
    if eval_split and (held_out is not None or source.path.is_file()):
        raise Refused("--eval-split is for data sets, and replaces --held-out", "remove it, or --held-out")
    if columns.reasoning and target.dataset_type != "sft":
        raise Refused("--reasoning is taught only by SFT", "add --for sft, or remove it")
    for_chats = {"system": target.system, "answer": columns.answer, "image-folder": target.image_folder}
    for flag, value in (for_chats | {"choices": columns.choices, "answer-type": columns.answer_type}).items():
        if value and target.dataset_type == "midtrain":
            raise Refused(f"--{flag} has no effect on raw text", "remove it")


def _read(converted: Converted, source: Source, skip_bad: bool) -> None:
    """Convert the source's records, and refuse it unless the result can be written."""
    before = len(converted.keys)
    with TerminalDisplay().counting("Converting", source.limit) as advance:
        for _ in converted.fill(source):
            advance()
    has_rows, columns = len(converted.keys) > before, converted.columns
    if converted.problems and not (skip_bad and has_rows):
        if has_rows:
            terminal.note("Nothing was written. To leave these rows out, add --skip-bad.")
        converted.problems.refuse_if_any()
    if converted.rejected and not has_rows:
        fix = "remove --keep-if" if columns.keep_if else "if its label means something else, name it with --ignore"
        raise Refused("every row is marked as a bad example", fix, source.name)
    if not has_rows:
        raise Refused("has no rows", "is this the right file?", source.name)
    converted.check_prompts_decide_golds()
    for name in columns.ignore:
        if folded(name) not in map(folded, converted.roles):
            raise Refused(f"there is no column {name!r} to ignore", suggest(name, converted.roles), source.name)
    if (columns.choices or columns.answer_type) and "multiple choice" not in converted.shapes:
        fix = "remove them, or name the text of the questions with --prompt and their options with --choices"
        raise Refused("--choices and --answer-type are for multiple-choice questions", fix, source.name)


def _split(converted: Converted, held_out: float | None) -> tuple[Side, Side]:
    keys = converted.held_out_keys(held_out if converted.target.eval_file else 0)
    return (lambda _, key: key not in keys), (lambda _, key: key in keys)


def _with_split(converted: Converted, source: Source, eval_split: str, skip_bad: bool) -> tuple[Side, Side]:
    """Read the held-out split too. It is kept whole, so training rows that share a prompt with it are dropped."""
    start = len(converted.keys)
    _read(converted, replace(source, split=eval_split), skip_bad)
    if min(converted.keys) == max(converted.keys):
        converted.keys = converted.exact_keys
    keys = set(converted.keys[start:])
    return (lambda _, key: key not in keys), (lambda position, _: position >= start)


def _warn(converted: Converted, leaked: int) -> None:
    if converted.problems:
        log.warning("%d rows are left out:\n%s", len(converted.problems), converted.problems)
    if converted.rejected:
        log.warning("%d rows are left out, since they are marked as bad examples.", converted.rejected)
    if leaked:
        log.warning("%d training rows are left out, since their prompts are also held out.", leaked)
    if unused := sorted(name for name, role in converted.roles.items() if not role):
        log.warning("These columns are left out: %s.", ", ".join(unused[:40]))
    if converted.with_several_golds:
        meaning = "the first is taught" if converted.target.dataset_type == "sft" else "any one of them is right"
        log.warning("%d rows have a list of answers, and %s.", converted.with_several_golds, meaning)
    if converted.unanswered and converted.target.dataset_type == "rl":
        log.warning(
            "%d rows have no answer. If the rewards need one, name its column with --answer.", converted.unanswered
        )


def _say_example(row: dict[str, Any], dataset_type: str) -> None:
    terminal.say("\nThe first row, as the model will see it:")
    if "text" in row:
        transcript.say_part("text", row["text"], _CHARACTERS_SHOWN)
        return
    if tools := row.get("tools"):
        names = (tool if isinstance(tool, str) else tool["function"]["name"] for tool in tools)
        transcript.say_part("tools", ", ".join(names), _CHARACTERS_SHOWN)
    for message in row["messages"]:
        transcript.say_message(message, _CHARACTERS_SHOWN)
        if dataset_type == "sft" and message["role"] == "assistant":
            terminal.say(f"{'':12}({'context only' if message.get('weight') == 0 else 'taught'})")
    if dataset_type != "sft":
        gold = row["metadata"].get("answer", "(none)")
        text = gold if isinstance(gold, str) else json.dumps(gold, ensure_ascii=False)
        transcript.say_part("gold", f"any of {text}" if isinstance(gold, list) else text, _CHARACTERS_SHOWN)
        if row.get("rewards") == ["exact_match"]:
            terminal.say("exact_match needs the gold and nothing else. --reward math finds it in a longer reply.")
