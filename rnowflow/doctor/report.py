"""Gathers runs into one HTML page that needs no other file and no network."""

import base64
import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from rnowflow.doctor.diagnosis import diagnose, rules
from rnowflow.evaluation.provenance import unlike
from rnowflow.evaluation.results import HEADLINES, caveat
from rnowflow.interfaces.chart import Chart, Row
from rnowflow.interfaces.series import Series
from rnowflow.runs.folder import RunFolder
from rnowflow.sdk import text_of
from rnowflow.utils.redaction import redact

MARK = '<meta name="generator" content="rnowflow report">'

_CURVES = (
    "reward/mean",
    "teacher/kl",
    "loss",
    "entropy",
    "length/mean",
    "kl",
    "grad_norm",
    "tools/calls",
    "time/step",
)
_MOST_POINTS = 400
_ROUNDING = 1e-5
_STEPS_SHOWN, _GROUPS_A_STEP, _EPISODES_A_GROUP = 6, 4, 8
_MOST_TOKENS, _MOST_CHARACTERS = 2000, 4000

Decode = Callable[[list[int]], str]


def report_page(runs: Sequence[tuple[str, Chart, RunFolder | None]]) -> str:
    """The page's script puts all text in as text, and its policy lets no other script run."""
    here = Path(__file__)
    page, script, style = (
        here.with_suffix(suffix).read_text(encoding="utf-8") for suffix in (".html", ".js", ".css")
    )
    described = [_describe(*run, title) for run, title in zip(runs, _held_out_titles(runs), strict=True)]
    data = json.dumps(redact(described)).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return page.format(mark=MARK, digest=digest, style=style, data=data, script=script)


def _held_out_titles(runs: Sequence[tuple[str, Chart, RunFolder | None]]) -> list[str]:
    """A title for each run's held-out curves. Runs share one, and so an axis, only if their scores are alike."""
    latest = {label: dict(chart.held_out[-1][1]) for label, chart, _ in runs if chart.held_out}

    def alike(a: str, b: str) -> bool:
        """Another trainer's results don't say how they were measured."""
        return a == b or (
            "provenance" in latest[a] and "provenance" in latest[b] and not unlike(latest[a], latest[b])
        )

    first_alike = {label: next(other for other in latest if alike(label, other)) for label in latest}
    apart = len(set(first_alike.values())) > 1
    return [f"held out as in {first_alike.get(label)}" if apart else "held out" for label, _, _ in runs]


def _describe(label: str, chart: Chart, run: RunFolder | None, held_out_title: str) -> dict[str, Any]:
    diagnosis = diagnose(chart, rules(chart.settings.get("doctor.ignore", ())))
    marked = (finding["metric"] for finding in diagnosis.findings)
    rewards = [f"rewards/{name}" for name in chart.rewards] if len(chart.rewards) > 1 else []
    curves = {
        key: _points(chart[key]) for key in (*_CURVES[:1], *rewards, *_CURVES[1:], *marked) if key and chart[key]
    }
    if max(map(abs, chart["loss"].values), default=0) < _ROUNDING:  # as with one on-policy update a step
        curves.pop("loss", None)
    caveats = [f"step {step}: {text}" for step, result in chart.held_out if (text := caveat(dict(result)))]
    notes = {}
    for key in HEADLINES:
        if points := [[step, result[key]] for step, result in chart.held_out if key in result]:
            curves[f"{held_out_title}: {key}"], notes[f"{held_out_title}: {key}"] = points, caveats
    return {
        "label": label,
        "about": [str(one) for key in ("algorithm.name", "model.path") if (one := chart.settings.get(key))],
        "steps": len(chart.rows),
        "findings": diagnosis.findings,
        "tooShort": not diagnosis.conclusive,
        "actions": run.record().get("actions", []) if run else [],
        "curves": curves,
        "notes": notes,
        "time": _time(chart, run),
        "rollouts": _rollouts(chart, _decoder(run)) if run else [],
    }


def _points(series: Series) -> list[list[float]]:
    size = -(-len(series) // _MOST_POINTS)
    chunks = ((series.steps[at : at + size], series.values[at : at + size]) for at in range(0, len(series), size))
    return [[steps[-1], float(f"{fmean(values):.5g}")] for steps, values in chunks]


def _time(chart: Chart, run: RunFolder | None) -> dict[str, float]:
    """Episodes overlap, so the slowest one's wait for tools and rewards stands for the step's."""
    step, sample, update, tools, rewards = (
        sum(chart[f"time/{phase}"].values) for phase in ("step", "sample", "update", "tools", "rewards")
    )
    waiting = min(1.0, sample / (tools + rewards or 1))
    return {
        "sampling": sample - waiting * (tools + rewards),
        "tools": waiting * tools,
        "rewards": waiting * rewards,
        "learning": update,
        "weight sync": step - sample - update,
        "loading, evals and checkpoints": max(0.0, run.record().get("seconds", 0) - step) if run else 0,
    }


def _rollouts(chart: Chart, decode: Decode | None) -> list[dict[str, Any]]:
    last = len(chart.rows) - 1
    chosen = sorted({round(last * at / (_STEPS_SHOWN - 1)) for at in range(_STEPS_SHOWN)}) if chart.rows else []
    steps = []
    for step in (chart.rows[at]["step"] for at in chosen):
        groups: dict[int, list[Row]] = {}
        for one in chart.rollouts(step):
            groups.setdefault(one["entry"], []).append(one)
        widest = sorted(groups.values(), key=lambda group: -len({one["total"] for one in group}))
        if widest:
            steps.append({"step": step, "groups": [_group(group, decode) for group in widest[:_GROUPS_A_STEP]]})
    return steps


def _group(rollouts: list[Row], decode: Decode | None) -> dict[str, Any]:
    ranked = sorted(rollouts, key=lambda one: (one["total"] is None, -(one["total"] or 0), bool(one["errors"])))
    if len(ranked) > _EPISODES_A_GROUP:
        del ranked[_EPISODES_A_GROUP // 2 : -_EPISODES_A_GROUP // 2]
    prompt = ranked[0]["messages"][: ranked[0]["prompt_messages"]]
    return {
        "line": ranked[0]["line"],
        "prompt": _as_text(prompt),
        "episodes": [_episode(one, decode) for one in ranked],
    }


def _episode(rollout: Row, decode: Decode | None) -> dict[str, Any]:
    """A piece is a text and, if the model wrote it, its advantage and its KL to the teacher."""
    pieces = _pieces(rollout, decode) if decode and rollout["segments"] else []
    text = _as_text(rollout["messages"][rollout["prompt_messages"] :])
    outcome = {key: rollout.get(key) for key in ("total", "rewards", "ended", "errors", "failure")}
    return outcome | {"pieces": pieces or [[text]]}


def _pieces(rollout: Row, decode: Decode) -> list[list[Any]]:
    logprobs = [logprob for segment in rollout["segments"] for logprob in segment["logprobs"]]
    advantages, teacher = rollout.get("advantages", 0.0), rollout.get("teacher_logprobs")
    pieces: list[list[Any]] = []
    count = 0
    for segment in rollout["segments"]:
        tokens, start = segment["tokens"], segment["sampled"][0]
        pending: list[int] = []
        for at in segment["sampled"][: max(0, _MOST_TOKENS - count)]:
            if between := [token for token in tokens[start:at] if token >= 0]:
                pieces.append([_shortened(decode(between))])
            pending, start = [*pending, tokens[at]], at + 1
            advantage = advantages[count] if isinstance(advantages, list) else advantages
            kl = logprobs[count] - teacher[count] if teacher else None
            count += 1
            text = decode(pending)
            inside_character = text.endswith("\ufffd") and len(pending) < 4 and at != segment["sampled"][-1]
            if not inside_character:
                pieces.append([text, round(advantage, 3), kl and round(kl, 3)])
                pending = []
        pieces.append(["\n"])
    return pieces + [[f"[{len(logprobs) - count:,} more tokens]"]] * (count < len(logprobs))


def _as_text(messages: Sequence[Row]) -> str:
    def calls(message: Row) -> str:
        return "".join(json.dumps(call["function"]) for call in message.get("tool_calls") or ())

    return _shortened("\n".join(f"{one['role']}: {text_of(one.get('content'))}{calls(one)}" for one in messages))


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def _decoder(run: RunFolder) -> Decode | None:
    """None until the run has saved its tokenizer with its first weights."""
    from tokenizers import Tokenizer

    file = next(
        iter([*run.path.glob("model/tokenizer.json"), *run.path.glob("checkpoints/step-*/tokenizer.json")]), None
    )
    if file is None:
        return None
    tokenizer = Tokenizer.from_file(str(file))
    # Decoded after another token, since some tokenizers drop the space that starts a text.
    lead = tokenizer.encode("a", add_special_tokens=False).ids

    @cache
    def decode(*tokens: int) -> str:
        return str(tokenizer.decode([*lead, *tokens], skip_special_tokens=False)).lstrip(" ").removeprefix("a")

    return lambda tokens: decode(*tokens)
