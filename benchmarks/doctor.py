"""Measures the doctor on real runs with injected faults, and on healthy runs.

Its thresholds were tuned on seeds 0 and 1 and on the `learn` benchmark, so these runs use other seeds.
"""

import io
import json
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

from benchmarks import toy
from benchmarks.measuring import ONE_THREAD, Results, measure
from rnowflow import cli
from rnowflow.api import Request
from rnowflow.doctor.charts import open_chart
from rnowflow.doctor.diagnosis import Finding, diagnose, rules
from rnowflow.doctor.monitor import LiveMonitor
from rnowflow.project.load import load_settings
from rnowflow.runs.folder import RunFolder
from rnowflow.utils.yamlfiles import read_yaml
from rnowflow_plugins.engines.torch.sampler import TorchSampler

SEEDS = (10, 11, 12)
_RETURN_ANSWER = 'return args.metadata["answer"]'


@dataclass(frozen=True)
class Case:
    """The settings of one toy run, faulty or healthy."""

    expected: str = ""
    """The ids of the findings that count as identifying the fault, separated by spaces."""
    overrides: str = ""
    rewards: dict[str, str] = field(default_factory=lambda: {"correct": "right"})
    tool: str | None = None
    answers: str = "usual"
    engine_fault: Callable[[], AbstractContextManager[Any]] = nullcontext


def _hotter_engine() -> AbstractContextManager[Any]:
    generate = TorchSampler.generate

    def hotter(sampler: TorchSampler, request: Request) -> Any:
        return generate(sampler, replace(request, temperature=1.5 * request.temperature))

    return patch.object(TorchSampler, "generate", hotter)


FAULTS = {
    "huge rate": Case("reward-collapse entropy-collapse", "trainer.learning_rate=0.1"),
    "rate that climbs too high": Case("reward-collapse", "trainer.learning_rate=0.08 trainer.warmup_steps=40"),
    "huge rate with a KL penalty": Case("kl-blowup", "trainer.learning_rate=0.1 algorithm.kl_penalty_coef=0.001"),
    "tiny rate": Case("reward-flat", "trainer.learning_rate=1e-4"),
    "many updates": Case(
        "ratio-blowup",
        "algorithm.epochs=4 algorithm.minibatches=4 trainer.learning_rate=0.01 trainer.max_steps=20",
    ),
    "idle critic": Case("critic-not-learning", "algo=ppo trainer.critic_learning_rate=1e-8 trainer.max_steps=20"),
    "greedy sampling": Case("zero-variance", "rollout.temperature=0.01", answers="new"),
    "tight token limit": Case("truncation", "rollout.max_tokens=2"),
    "constant reward": Case("zero-variance", "trainer.max_steps=20", {"correct": "0.5"}),
    "impossible reward": Case("zero-variance", "trainer.max_steps=20", {"correct": "reply == 'yes'"}),
    "trivial reward": Case("zero-variance", "trainer.max_steps=20", {"correct": "len(reply) < 99"}),
    "gameable reward": Case("format-gaming", "", {"correct": "right", "format": "'!' in reply"}, answers="random"),
    "noisy judge": Case(
        "judge-inconsistent", "", {"correct": "right if random.random() < 0.4 else random.random()"}
    ),
    "raising reward": Case(
        "reward-errors", "trainer.max_steps=20", {"correct": "right / (random.random() < 0.7)"}
    ),
    "overflowing reward": Case("non-finite", "algo=dr_grpo trainer.max_steps=10", {"correct": "1e30 * right"}),
    "pay for length": Case(
        "length-blowup", "", {"correct": "0.1 * right + 0.02 * reply.count('.')"}, answers="random"
    ),
    "length penalty": Case("length-collapse", "", {"correct": "right - 0.2 * len(reply)"}, answers="random"),
    "leaked rows": Case("contamination", answers="leaked"),
    "other held-out task": Case("eval-gap", answers="shifted"),
    "late reward": Case(
        "credit-dilution",
        "rollout.max_turns=8 rollout.termination_policy=max_turns rollout.max_tokens=8 trainer.max_steps=20",
        {"correct": "sum(one['content'].endswith(args.metadata['answer']) for one in messages) > 4"},
        answers="new",
    ),
    "flaky tool": Case(
        "env-flaky",
        "trainer.max_steps=20",
        tool=f"1 / (random.random() < 0.5); {_RETURN_ANSWER}",
        answers="random",
    ),
    "changed tool": Case(
        "tool-parse-failures", "trainer.max_steps=10", tool=f"key: str, |{_RETURN_ANSWER}", answers="random"
    ),
    "taxed tool": Case("tool-abandoned", "", {"correct": "right - (len(messages) > 2)"}, _RETURN_ANSWER, "random"),
    "slow tool": Case(
        "rollout-bottleneck", "trainer.max_steps=6", tool=f"time.sleep(0.08); {_RETURN_ANSWER}", answers="random"
    ),
    "engine at another temperature": Case("sampler-mismatch", "trainer.max_steps=10", engine_fault=_hotter_engine),
    "sampling far ahead": Case("staleness", "trainer.max_steps=20 rollout.max_staleness=8"),
}
HEALTHY = {
    "grpo": Case(),
    "converged": Case(overrides="trainer.max_steps=100"),
    "still rising": Case(overrides="trainer.learning_rate=1e-3"),
    "KL penalty": Case(overrides="algorithm.kl_penalty_coef=0.02"),
    "dapo": Case(overrides="algo=dapo"),
    "ppo": Case(overrides="algo=ppo trainer.learning_rate=1e-3"),
    "two rewards": Case(rewards={"correct": "right", "format": "'!' in reply"}),
    "tool": Case(tool=_RETURN_ANSWER, answers="random"),
}
FIXABLE = (
    "huge rate",
    "tiny rate",
    "many updates",
    "greedy sampling",
    "tight token limit",
    "huge rate with a KL penalty",
)


@cache
def _model(scratch: Path) -> Path:
    return toy.write_model(scratch / "toy-model")


def train(scratch: Path, name: str, seed: int, fix: Sequence[str] = ()) -> Path:
    """Train a case unless its run exists, and return the run's folder. It runs in-process to import torch once."""
    case, project = (FAULTS | HEALTHY)[name], scratch / "toy" / name.replace(" ", "-")
    if not project.exists():
        toy.write_project(project, _model(scratch), case.rewards, case.tool, case.answers)
    run = project / f"seed-{seed}{'-fixed' * bool(fix)}"
    if not run.exists():
        arguments = [
            "run",
            "-d",
            str(project),
            f"run.dir={run}",
            f"seed={seed}",
            ONE_THREAD,
            *case.overrides.split(),
            *fix,
        ]
        with case.engine_fault(), redirect_stdout(io.StringIO()), redirect_stderr(stderr := io.StringIO()):
            assert cli.run(arguments) == 0, stderr.getvalue()
    return run


def findings(run: Path) -> list[Finding]:
    return diagnose(open_chart(str(run))[1], rules()).findings


def faults(scratch: Path) -> Results:
    triggered, hits = set[str](), 0
    for name, case in FAULTS.items():
        found = [[finding["id"] for finding in findings(train(scratch, name, seed))] for seed in SEEDS]
        triggered.update(*found)
        hits += (case_hits := sum(not set(ids[:2]).isdisjoint(case.expected.split()) for ids in found))
        yield {"fault": name, "in_top_two": case_hits, "found": found}
    yield {
        "in_top_two": hits,
        "runs": len(FAULTS) * len(SEEDS),
        "never_triggered": sorted(rules().keys() - triggered),
    }


def healthy(scratch: Path) -> Results:
    for name in HEALTHY:
        runs = [train(scratch, name, seed) for seed in SEEDS]
        yield {
            "run": name,
            "reward": list(map(_final_score, runs)),
            "found": [[f"{finding['id']} ({finding['severity']})" for finding in findings(run)] for run in runs],
            "warned_on_the_way": [list(RunFolder(run).record().get("warned", ())) for run in runs],
        }


def fixes(scratch: Path) -> Results:
    """Repeat each faulty run with the overrides of the first finding that suggests any."""
    for name, seed in ((name, seed) for name in FIXABLE for seed in SEEDS):
        broken = train(scratch, name, seed)
        fix: list[str] = next((finding["overrides"] for finding in findings(broken) if finding["overrides"]), [])
        yield {
            "fault": name,
            "fix": fix,
            "broken": _final_score(broken),
            "fixed": _final_score(train(scratch, name, seed, fix)),
        }


def speed(scratch: Path) -> Results:
    """Time the doctor and the live checks on a real run's steps, repeated to 10,000."""
    source = RunFolder(train(scratch, "grpo", SEEDS[0]))
    steps = source.metrics()
    rows = [steps[index % len(steps)] | {"step": index + 1} for index in range(10_000)]
    long_run = RunFolder(scratch / "long")
    long_run.path.mkdir()
    long_run.create(source.config_file.read_text(), id="long", state="finished", warned={})

    config = load_settings(source.path.parent, []).config.doctor
    monitor, started = (
        LiveMonitor(config, read_yaml(long_run.config_file).values, long_run, Mock()),
        time.perf_counter(),
    )
    for row in rows:
        monitor.after_step(row)
    live = (time.perf_counter() - started) / len(rows)
    (long_run.path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    toy_step = sum(row["time/step"] for row in steps) / len(steps)
    yield {
        "doctor_seconds": measure("rnowflow", "doctor", long_run.path).seconds,
        "live_ms_a_step": 1000 * live,
        "toy_step_ms": 1000 * toy_step,
    }


def _final_score(run: Path) -> float:
    """Return the training reward late in the run. Held-out scores won't do: greedy decoding starts out right."""
    return round(open_chart(str(run))[1]["reward/mean"].late, 2)
