"""Benchmarks of tools in Docker sandboxes. RNOWFLOW_TEST_IMAGE may name another base image with Python."""

import asyncio
import json
import os
import random
import time
from collections import Counter
from datetime import datetime
from importlib import import_module
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import psutil

from benchmarks.measuring import ONE_THREAD, Results, held_out, max_gap, train
from rnowflow.api import ChatRequest, Endpoint, Entry, Message, Reply
from rnowflow.project.load import load_project
from rnowflow.project.project import Project
from rnowflow.rollouts.dialogue import EndpointGenerator
from rnowflow.runtime.rollouts import start_environment, start_tools
from rnowflow.tools.toolbox import CallContext, execute_call
from rnowflow.utils.clock import Clock
from rnowflow.utils.tasks import for_each, gather

_EXAMPLE = Path(__file__).parent.parent / "examples/calculator"
_BASE_IMAGE = [f"sandbox.base_image={image}" for image in [os.environ.get("RNOWFLOW_TEST_IMAGE")] if image]
_TOOLS = """\
import time

from rnowflow import tool


@tool(sandbox=True, timeout=5)
def python(code: str):
    exec(code)
"""
_FAULTS = {
    "hang": "import subprocess; subprocess.run(['sleep', '600'])",
    "crash": "import ctypes; ctypes.string_at(0)",
    "flood": "[print('x' * 2**20) for _ in range(20)]; raise ValueError('x' * 2**24)",
}


def learning(scratch: Path) -> Results:
    """Train the calculator example: a short SFT run teaches the syntax of a call, and GRPO teaches the task."""
    sft = "algo=sft", "data.train_file=warm_start.jsonl", "data.eval_file=false", "trainer.learning_rate=1e-3"
    warm, run = scratch / "warm", scratch / "calculator"
    train(_EXAMPLE, *sft, ONE_THREAD, run=warm)
    measured, steps = train(_EXAMPLE, f"model.path={warm}", *_BASE_IMAGE, ONE_THREAD, run=run)
    yield held_out(run) | {"steps": len(steps), "cpu_seconds": measured.cpu_seconds} | max_gap(steps)


def call(scratch: Path) -> Results:
    """Measure the time from a parsed call to its result, for a tool that does nothing."""
    project = _project(scratch / "call", 1)

    async def milliseconds() -> list[float]:
        async with start_tools(project) as (toolbox, sandboxes):
            assert sandboxes is not None
            async with sandboxes.lease(entry := project.train[0]) as sandbox:
                tools, caller, times = await toolbox.tools_for(entry), CallContext(entry, Clock(), sandbox), []
                for _ in range(1001):
                    started = time.perf_counter()
                    _, record = await execute_call(_call("pass"), tools, caller, 0)
                    times.append(1000 * (time.perf_counter() - started))
                    assert record.outcome == "ok"
        return times[1:]

    times = asyncio.run(milliseconds())
    yield {"median_ms": median(times), "p99_ms": quantiles(times, n=100)[-1]}


def overlap(scratch: Path) -> Results:
    """Measure how well decoding and tool calls overlap, in 64 episodes of 3 turns on SmolLM2.

    Each turn is 24 sampled tokens and a call. The decode time is measured with calls that return at once.
    """
    from rnowflow.runtime.local import start_local

    limits = "rollout.max_turns=3", "rollout.max_tokens=24", "rollout.ignore_eos=true", "sandbox.warm=64"
    project = _project(scratch / "overlap", 8, *limits)

    async def seconds() -> dict[float, list[float]]:
        times: dict[float, list[float]] = {0: [], 1: []}
        async with start_local(project, datetime.now(), training=False) as workers:
            for step, pause in enumerate([0, *[0, 1] * 3]):

                def as_call(*_: Any, pause: float = pause) -> Message:
                    return {"role": "assistant", "content": "", "tool_calls": [_call(f"time.sleep({pause})")]}

                # Every reply is parsed as the same call, so that all episodes do equal work.
                vars(workers.loader.chat)["parse"] = as_call
                started = time.perf_counter()
                groups = await gather(workers.episodes.group(entry, 8, step, 1.0) for entry in project.train)
                times[pause] += [time.perf_counter() - started] if step else []
                episodes = [episode for group in groups for episode in group.episodes]
                assert [call.outcome for episode in episodes for call in episode.calls] == ["ok"] * 192
                assert workers.sampler is not None
                await workers.sampler.update({}, step)
                await asyncio.sleep(15)  # the pool replaces used sandboxes, as it does during an update
        return times

    decode, both = map(median, asyncio.run(seconds()).values())
    yield {"decode": decode, "tools": 3.0, "both": both, "ratio": both / max(decode, 3.0)}


class _FaultyModel(Endpoint):
    """A scripted model that makes two calls and then replies. A tenth of the calls hang, crash or flood."""

    def __init__(self) -> None:
        self.written: Counter[str] = Counter()

    async def respond(self, request: ChatRequest) -> Reply:
        if len(request.messages) == 5:
            return Reply(message={"role": "assistant", "content": "done"}, ended="stop")
        rng = random.Random(request.seed)
        self.written[kind := rng.choice(list(_FAULTS)) if rng.random() < 0.1 else "fine"] += 1
        return Reply(
            message={"role": "assistant", "content": "", "tool_calls": [_call(_FAULTS.get(kind, "pass"))]},
            ended="stop",
        )

    async def close(self) -> None:
        pass


def soak(scratch: Path) -> Results:
    """Play 1,000 episodes with faulty calls, and report the memory, containers and processes left over."""
    project, model = _project(scratch / "soak", 1000, "rollout.max_turns=3"), _FaultyModel()
    config, engine = project.settings.config.rollout, import_module("docker").from_env()
    tally: Counter[str] = Counter()
    memory: list[int] = []

    async def run() -> None:
        async with start_environment(project) as rollouts_of:
            rollouts = rollouts_of(EndpointGenerator(config, model, config.max_context_window))

            async def play(entry: Entry) -> None:
                (episode,) = (await rollouts.group(entry, 1, 1, 1.0)).episodes
                outcome = "left_out" if episode.error else "failed" if episode.failure else "scored"
                tally.update(["episodes", outcome, *["retries"] * episode.retries])
                tally.update(f"calls_{call.outcome}" for call in episode.calls)
                if tally["episodes"] % 200 == 0:
                    memory.append(psutil.Process().memory_info().rss >> 20)

            await for_each(project.train, play, 16)

    containers, started = len(engine.containers.list(all=True)), time.perf_counter()
    asyncio.run(run())
    yield {
        **tally,
        "written": dict(model.written),
        "seconds": time.perf_counter() - started,
        "mib_every_200": memory,
        "containers_left": len(engine.containers.list(all=True)) - containers,
        "processes_left": len(psutil.Process().children(recursive=True)),
    }


def _project(folder: Path, rows: int, *overrides: str) -> Project:
    folder.mkdir()
    entries = (
        {
            "messages": [{"role": "user", "content": f"Count to {n}."}],
            "metadata": {"answer": n},
            "docker": "rnowflow/python",
        }
        for n in range(rows)
    )
    (folder / "train.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    (folder / "config.yml").write_text((_EXAMPLE / "config.yml").read_text())
    (folder / "tools.py").write_text(_TOOLS)
    return load_project(folder, ["reward=exact_match", *_BASE_IMAGE, *overrides])


def _call(code: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": "python", "arguments": json.dumps({"code": code})}}
