"""Rules on tools, reward functions and what runs them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rnowflow.api import Cause, Chart, Check, Rule, Source, Symptom
from rnowflow_plugins.rules import common
from rnowflow_plugins.rules.common import cause, first_error
from rnowflow_plugins.rules.sources import handbook, verl

_ENOUGH_CALLS = 40
_SCORED_ENDINGS = ("stop", "length", "context", "max_turns")


def _has_call(rollout: Mapping[str, Any], outcome: str) -> bool:
    return any(call["outcome"] == outcome for call in rollout["calls"])


def _recent_share(chart: Chart, outcome: str) -> float:
    """Of the latest steps' calls, going back until there are enough to judge by."""
    bad = calls = 0.0
    for count, row in enumerate(reversed(chart.rows), 1):
        bad, calls = bad + (row.get(f"tools/{outcome}") or 0), calls + (row.get("tools/calls") or 0)
        if calls >= _ENOUGH_CALLS and count >= chart["tools/calls"].window:
            return bad / calls
    return 0.0


def _commonest_error(chart: Chart, outcome: str) -> str:
    calls = (call for one in chart.latest_rollouts() for call in one["calls"] if call["outcome"] == outcome)
    return "".join(error for error, _ in Counter(call["error"][:200] for call in calls).most_common(1))


@cause("The model gets names or arguments wrong.", "Make the tools simpler and their docstrings plainer.")
def _wrong_arguments(chart: Chart) -> Check:
    error = _commonest_error(chart, "invalid")
    return Check("JSON" not in error and "names no tool" not in error if error else None, error)


@dataclass(frozen=True)
class ToolParseFailures(Rule):
    summary = "Many tool calls are malformed or don't fit their tool."
    keywords = "parse parsing invalid json syntax arguments function calling broken format"
    source = handbook("calls that can't be parsed", "tool-call-parse-failures")
    needs, min_steps, depth = ("tools/invalid",), 5, 2
    causes = (
        common.too_few_tokens,
        _wrong_arguments,
        Cause("The model doesn't know the syntax of a call.", "Warm it up with SFT on a few dozen episodes."),
    )

    def examine(self, chart: Chart) -> Symptom | None:
        share = chart.share("tools/invalid", of="tools/calls")
        if (recent := _recent_share(chart, "invalid")) < 0.3 or (share.late < share.early and share.trend < -2):
            return None
        serious = not chart.mastered
        return Symptom(f"{recent:.0%} are.", share.since(0.2), serious, lambda one: _has_call(one, "invalid"))


@cause(
    "Episodes with a call earned no more than those without.",
    "Make sure that the tool helps, and that calls cost nothing.",
)
def _calls_do_not_pay(chart: Chart) -> Check:
    scored = [one for row in chart.rows[:5] for one in chart.rollouts(row["step"]) if one["total"] is not None]
    sides = [[one["total"] for one in scored if bool(one["calls"]) == called] for called in (True, False)]
    if not all(sides):
        return Check(None)
    calling, silent = (sum(side) / len(side) for side in sides)
    return Check(calling <= silent + 0.05, f"at first they earned {calling:.3g} against {silent:.3g}")


@cause("The model has never called one.", "Warm it up with SFT on episodes that do, or use a larger model.")
def _never_called(chart: Chart) -> Check:
    calls = sum(chart["tools/calls"].values)
    return Check(calls == 0, f"it has made {calls:.0f} calls")


@dataclass(frozen=True)
class ToolAbandoned(Rule):
    summary = "The model doesn't use its tools."
    keywords = "stops stopped calling using never calls ignores tool search answers directly guesses"
    source = Source("Su et al. 2025, Pixel Reasoner", "https://github.com/TIGER-AI-Lab/Pixel-Reasoner")
    needs, min_steps, depth = ("tools/calls", "reward/mean"), 8, 2
    causes = (_never_called, _calls_do_not_pay, common.rate_too_high)

    def examine(self, chart: Chart) -> Symptom | None:
        calls = chart.share("tools/calls", of="episodes/total")
        before = max(calls.start, calls.peak)
        if calls.late > 0.15 * before or chart.mastered:
            return None
        evidence = f"Calls an episode went from {before:.2f} to {calls.late:.2f}, {common.earning(chart)}."
        steps, serious = calls.since(0.5 * before, above=False), chart.progress < 0.5
        return Symptom(evidence, steps, serious, lambda one: not one["calls"])


@cause("Tools fail.", "If the model is not to blame, retry inside the tool, or give it longer.")
def _failing_tools(chart: Chart) -> Check:
    error = _commonest_error(chart, "failed")
    return Check(bool(error), error, chart.scaled("rollout.tool_timeout", 4) if "timed out" in error else [])


@cause("Sandboxes, servers or the engine drop out.", "Run fewer at once, and look at their logs.")
def _outages(chart: Chart) -> Check:
    retries = sum(chart["episodes/retries"].values)
    observed = first_error(chart, "unavailable") or f"{retries:.0f} episodes were started again"
    return Check(retries > 0, observed, chart.scaled("sandbox.max_boxes", 0.5))


@cause("Episodes run out of time, and count as failed.", "If the model is not to blame, give them longer.")
def _timeouts(chart: Chart) -> Check:
    count = sum(chart["ended/timeout"].values)
    return Check(count > 0, f"{count:.0f} did", chart.scaled("rollout.rollout_timeout", 4))


@cause(
    "Episodes destroy or fill their sandboxes, and count as failed.",
    "If the model is not to blame, raise the sandbox's limits.",
)
def _aborted(chart: Chart) -> Check:
    return Check(sum(chart["ended/aborted"].values) > 0, first_error(chart, "aborted"))


@dataclass(frozen=True)
class EnvFlaky(Rule):
    summary = "The environment fails often, which the model can't tell from its own mistakes."
    keywords = "env flaky tool errors timeouts timeout rate limit 429 api sandbox container crashes intermittent"
    source = handbook("flaky environments", "env-flakiness")
    needs, min_steps, depth = ("episodes/retries",), 3, 2
    causes = (_outages, _timeouts, _aborted, _failing_tools)

    def examine(self, chart: Chart) -> Symptom | None:
        lost = chart.share("episodes/retries", "ended/unavailable", of="episodes/total")
        cut_short = chart.share("ended/timeout", "ended/aborted", of="episodes/total")
        failed = chart.share("tools/failed", of="tools/calls")
        if lost.late > 0.05:
            evidence = f"Up to {min(lost.late, 1):.0%} of episodes were lost or started again."
            return Symptom(evidence, lost.since(0.03), lost.late > 0.2, lambda one: bool(one["errors"]))
        if cut_short.late > 0.05 and cut_short.trend > -2:
            evidence = f"{cut_short.late:.0%} of episodes time out or break off, and training doesn't lower that."
            serious = cut_short.late > 0.2
            return Symptom(evidence, cut_short.since(0.03), serious, lambda one: bool(one["errors"]))
        if (recent := _recent_share(chart, "failed")) > 0.2 and failed.trend > -2:
            evidence = f"{recent:.0%} of tool calls fail, and training doesn't lower that."
            return Symptom(evidence, failed.since(0.15), not chart.mastered, lambda one: _has_call(one, "failed"))
        return None


@cause(
    "A reward raises on some replies.",
    "If those replies may be right, mend the reward: they get the lowest total.",
)
def _raising(chart: Chart) -> Check:
    error = first_error(chart, *_SCORED_ENDINGS)
    return Check("timed out" not in error if error else None, error)


@cause("A reward runs out of time.", "Give it longer.")
def _slow_reward(chart: Chart) -> Check:
    error = first_error(chart, *_SCORED_ENDINGS)
    return Check("timed out" in error if error else None, "", chart.scaled("rollout.reward_timeout", 4))


@dataclass(frozen=True)
class RewardErrors(Rule):
    summary = "Rewards fail on many episodes, which counts against the model."
    keywords = "reward function exception exceptions crashes raises traceback none nan error failed skipped"
    source = Source("TRL, on completions that get no score", "https://github.com/huggingface/trl/pull/5902")
    needs, min_steps, depth = ("episodes/reward_errors",), 3, 2
    causes = (_raising, _slow_reward)

    def examine(self, chart: Chart) -> Symptom | None:
        share = chart.share("episodes/reward_errors", of="episodes/total")
        if share.late < 0.05:
            return None
        falling = share.late < share.early and share.trend < -2  # the model is learning what the reward can read
        evidence, serious = f"They fail on {share.late:.0%}.", share.late > 0.15 and not falling
        return Symptom(evidence, share.since(0.03), serious, lambda one: bool(one["errors"]))


def _waiting_for(chart: Chart, kind: str, workers: str) -> Check:
    share = chart.share(f"time/{kind}", of="time/step").late
    observed = f"the slowest episode spends {chart[f'time/{kind}'].late:.1f} s on them"
    return Check(share > 0.3, observed, chart.scaled(workers, 2))


@dataclass(frozen=True)
class RolloutBottleneck(Rule):
    summary = "Steps mostly wait for tools or rewards."
    keywords = (
        "slow speed throughput gpu idle utilisation utilization waiting latency long tail straggler takes forever"
    )
    source = verl("agentic rollouts", "start/agentic_rl.rst")
    needs, min_steps = ("time/rewards",), 5
    causes = (
        Cause(
            "Tools are slow, or queue.",
            "Cache their results, lower their time limit, or run more at once.",
            lambda chart: _waiting_for(chart, "tools", "rollout.tool_workers"),
        ),
        Cause(
            "Rewards are slow, or queue.",
            "Make them quicker, or run more at once.",
            lambda chart: _waiting_for(chart, "rewards", "rollout.reward_workers"),
        ),
    )

    def examine(self, chart: Chart) -> Symptom | None:
        share, step = chart.share("time/tools", "time/rewards", of="time/step"), chart["time/step"]
        if share.late < 0.6 or step.late < 1:
            return None
        return Symptom(
            f"They take {min(share.late, 1):.0%} of a step of {step.late:.1f} s.", share.since(0.5), serious=False
        )
