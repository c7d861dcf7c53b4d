"""Measures what each algorithm learns on SmolLM2-135M. Runs use one thread, so that two can share two cores."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks.measuring import ONE_THREAD, Measured, Results, held_out, max_gap, measure, train
from benchmarks.workloads import WORKLOADS

_TWO_UPDATES = ["algorithm.minibatches=2"]  # with one update per batch, GSPO, SAPO and CISPO match GRPO
ALGORITHMS = {
    "dr_grpo": [],
    "dapo": [],
    "gspo": _TWO_UPDATES,
    "sapo": _TWO_UPDATES,
    "cispo": _TWO_UPDATES,
    "rloo": [],
    "reinforce": [],
    "ppo": [],
}


@cache
def _learn(scratch: Path, algorithm: str, seed: int) -> tuple[Path, Measured, list[dict[str, float]]]:
    project = WORKLOADS["learn"].write(scratch / f"learn-{algorithm}-{seed}", seed)
    return project, *train(project, f"algo={algorithm}", *ALGORITHMS.get(algorithm, []), ONE_THREAD)


def _result(
    project: Path, measured: Measured, steps: list[dict[str, float]], key: str = "pass@1"
) -> dict[str, float]:
    return {
        **held_out(project / "run", key),
        "steps": len(steps),
        "cpu_seconds": measured.cpu_seconds,
        **max_gap(steps),
    }


def learn(scratch: Path) -> Results:
    for seed in range(3):
        yield {"seed": seed} | _result(*_learn(scratch, "grpo", seed))


def algorithm(name: str, scratch: Path) -> Results:
    project, measured, steps = _learn(scratch, name, 0)
    reached = next((step["step"] for step in steps if step["reward/mean"] >= 0.9), None)
    yield _result(project, measured, steps) | {"reward_0.9_at": reached}


def distill_larger(scratch: Path) -> Results:
    project = _without_rewards(replace(WORKLOADS["short"], learnable=True).write(scratch / "larger"))
    sizes = "data.batch_size=8", "data.group_size=2", "rollout.max_tokens=24"
    measured, steps = train(project, *_distill_overrides("HuggingFaceTB/SmolLM2-360M-Instruct"), *sizes)
    yield _result(project, measured, steps, "teacher/kl")


def distill_skill(scratch: Path) -> Results:
    """Distill a teacher that learned `learn` by GRPO into a student that has other prompts and no reward."""
    task, *_ = _learn(scratch, "grpo", 0)
    project = _without_rewards(WORKLOADS["learn"].write(scratch / "skill", seed=10))
    measured, steps = train(project, *_distill_overrides(str(task / "run")), "data.group_size=4")
    scored = json.loads(
        measure("rnowflow", "eval", "-d", task, "-m", project / "run", "--json", ONE_THREAD).output
    )
    yield _result(project, measured, steps, "teacher/kl") | {"pass@1": scored["pass@1"]}


def _distill_overrides(teacher: str) -> list[str]:
    return ["algo=distill", f"teacher.path={teacher}", "algorithm.kl_penalty_coef=1", ONE_THREAD]


def _without_rewards(project: Path) -> Path:
    (project / "rewards.py").unlink()
    for file in project.glob("*.jsonl"):
        prompts = [{"messages": json.loads(line)["messages"]} for line in file.read_text().splitlines()]
        file.write_text("".join(json.dumps(row) + "\n" for row in prompts))
    return project
