"""`check --rollouts`."""

import asyncio
from collections.abc import Iterator
from typing import Any

from rnowflow.cli import terminal
from rnowflow.interfaces import RemoteEngine
from rnowflow.project.load import Project

Report = dict[str, Any]


def rehearsal(project: Project) -> Report:
    if isinstance(project.settings.engine, RemoteEngine):
        raise project.settings.engine.training_refusal()
    terminal.note("Rehearsing a step ...")
    from rnowflow.workflows.rehearsal import rehearse

    report = asyncio.run(rehearse(project))
    metrics = report.pop("metrics")

    def share(part: str, whole: str) -> float | None:
        return metrics[part] / metrics[whole] if part in metrics and metrics.get(whole) else None

    compares = project.settings.algorithm.min_group_size > 1
    counted = metrics["episodes/total"] - metrics["episodes/errors"]
    report |= {
        "episodes": metrics["episodes/total"],
        "reward": metrics.get("reward/mean") if any(key.startswith("rewards/") for key in metrics) else None,
        "passed": metrics["episodes/passed"] / counted if counted and "episodes/passed" in metrics else None,
        "spread": 1 - metrics["groups/no_spread"] / metrics["groups/total"] if compares else None,
        "truncated": share("episodes/truncated", "episodes/total"),
        "failed": share("episodes/failed", "episodes/total"),
        "left_out": share("episodes/errors", "episodes/total"),
        "calls": share("tools/calls", "episodes/total"),
        "invalid_calls": share("tools/invalid", "tools/calls"),
        "failed_calls": share("tools/failed", "tools/calls"),
    }
    return report | {"warnings": list(_warnings(report))}


def say_rehearsal(report: Report) -> None:
    lines = {
        "Mean reward": ("reward", ".3g"),
        "Groups whose rewards differ": ("spread", ".0%"),
        "Cut off": ("truncated", ".0%"),
        "Failed": ("failed", ".0%"),
        "Left out": ("left_out", ".0%"),
        "Calls an episode": ("calls", ".2f"),
        "Invalid calls": ("invalid_calls", ".0%"),
        "Failed calls": ("failed_calls", ".0%"),
    }
    rows = [[label, f"{report[key]:{style}}"] for label, (key, style) in lines.items() if report[key] is not None]
    rows += [
        [f"Always replying {one['reply'][:30]!r} earns", f"{one['reward']:.3g}"] for one in report["constants"]
    ]
    cost = f", ${report['cost']:,.2f}" if report["cost"] else ""
    rows.append(
        [
            "Time, without evals",
            f"{report['step_seconds']:.1f} s a step, {terminal.duration(report['seconds'])} in all{cost}",
        ]
    )
    rows.append(["Peak memory", f"{report['peak_gib']:.1f} GiB"])
    terminal.say(f"\nIn {report['episodes']} episodes of the model as it is now:")
    terminal.say_table([[f"  {label}", value] for label, value in rows])
    terminal.say("\n" + ("\n".join(report["warnings"]) or "There is something to learn."))


def _warnings(report: Report) -> Iterator[str]:
    if report["left_out"] > 0.05:
        yield f"Many episodes are left out. One: {report['error']}"
    if (report["failed"] or 0) > 0.05:
        yield f"{report['failed']:.0%} of the episodes count as failed. One: {report['failure']}"
    if report["spread"] is not None and report["spread"] < 0.2 and report["reward"] is not None:
        if report["passed"] > 0.8:
            yield "There is little to learn: the model passes nearly always. Bring harder prompts."
        else:
            yield "There is little to learn: attempts seldom differ. Give partial credit, or start with SFT."
    if report["truncated"] > 0.7:
        yield "Most episodes are cut off. Unless brevity is the task, raise rollout.max_tokens."
    if report["calls"] == 0:
        yield "The model calls no tool, so it can't be rewarded for it. Start with SFT, or use a larger model."
    if (report["invalid_calls"] or 0) > 0.3:
        yield "Many calls are invalid. See why with `rnowflow test`."
    if (report["failed_calls"] or 0) > 0.3:
        yield "Many calls fail. See why with `rnowflow test`."
    for one in report["constants"]:
        lazy = one["reply"] == "" and one["reward"] > 0 and one["reward"] >= (report["reward"] or 0)
        if one["passed"] > 0.5 or lazy:
            yield f"The reward can be gamed: always replying {one['reply'][:60]!r} earns {one['reward']:.3g}."
