"""Measures time and memory with each dimension of a run ten times larger, on a model with random weights.

The model is wide enough for arithmetic to outweigh fixed overhead, which would make every ratio look better.
"""

import json
import random
import string
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import psutil

from benchmarks import calling
from benchmarks.measuring import Results, measure, train

_WIDTH, _INNER, _LAYERS = 256, 768, 4
_TOOL = (
    'from rnowflow import tool\n\n@tool\ndef find_order(order: str) -> str:\n    "Finds it."\n    return "Sent."\n'
)
_REWARD = """\
import zlib
from rnowflow import get_response, reward

@reward
def score(args, messages):
    return zlib.crc32(get_response(messages).encode()) / 2**32
"""


@dataclass(frozen=True)
class Size:
    """The dimensions of a project: group size, prompt length, turns per episode and number of rows."""

    group: int = 8
    prompt: int = 500
    turns: int = 2
    rows: int = 10_000

    def write(self, folder: Path, model: Path, steps: int = 4) -> Path:
        folder.mkdir()
        rng = random.Random(0)
        prompts = ["".join(rng.choices(string.ascii_lowercase, k=self.prompt)) for _ in range(100)]
        with (folder / "train.jsonl").open("w") as file:
            for index in range(self.rows):
                messages = [{"role": "user", "content": prompts[index % 100]}]
                file.write(json.dumps({"messages": messages, "rewards": ["score"]}) + "\n")
        config = {
            "dataset_type": "rl",
            "data": {"batch_size": 2, "group_size": self.group, "shuffle": False},
            "model": {"path": str(model), "family": "calling", "qlora_rank": 16},
            "algorithm": {"kl_penalty_coef": 0},
            "rollout": {"max_tokens": 32, "ignore_eos": True, "max_turns": self.turns},
            "trainer": {"num_epochs": 1, "max_steps": steps},
        }
        for name, text in {"config.yml": json.dumps(config), "rewards.py": _REWARD, "tools.py": _TOOL}.items():
            (folder / name).write_text(text)
        return folder


def growth(scratch: Path) -> Results:
    calling.install(scratch)
    measure(__name__, model := scratch / "growth-model", _WIDTH, _INNER, _LAYERS)
    baseline: dict[str, float] = {}
    for name in ("usual", "group", "prompt", "turns", "rows"):
        size = Size() if name == "usual" else replace(Size(), **{name: 10 * getattr(Size(), name)})
        measured, steps = train(project := size.write(scratch / f"growth-{name}", model), "tracker=none")
        figures = {
            "step": median(step["time/step"] for step in steps[1:]),
            "peak_mib": measured.peak_mib,
            "work": _multiplications(project / "run"),
        }
        baseline = baseline or figures
        yield {"larger": name, "step": figures["step"], "peak_mib": figures["peak_mib"]} | {
            f"{key}_ratio": figures[key] / baseline[key] for key in figures
        }


def many_steps(scratch: Path) -> Results:
    """Track memory and step time over 1,000 steps, with MLflow, the doctor and checkpoints on as usual."""
    calling.install(scratch)
    measure(__name__, model := scratch / "tiny-model", 32, 48, 2)
    project, steps = Size(group=4, prompt=20, turns=1).write(scratch / "many", model, 1000), 0
    file, memory = project / "run/metrics.jsonl", {}
    command = [
        sys.executable,
        "-m",
        "rnowflow",
        "-d",
        str(project),
        f"run.dir={file.parent}",
        "rollout.max_tokens=8",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while steps < 1000 and run.poll() is None:
            memory[steps] = psutil.Process(run.pid).memory_info().rss / 2**20
            time.sleep(0.2)
            steps = file.read_bytes().count(b"\n") if file.exists() else 0
    seconds = [json.loads(line)["time/step"] for line in file.read_text().splitlines()]
    for end in (100, 200, 500, 1000):
        yield {
            "steps": end,
            "mib": max(mib for step, mib in memory.items() if end - 50 <= step < end),
            "step": median(seconds[end - 50 : end]),
        }


def _multiplications(run: Path) -> float:
    """Return the number of multiplications in one forward pass over the last step's prefix tree."""
    *_, last = sorted((run / "rollouts").iterdir())
    episodes = map(json.loads, last.read_text().splitlines())
    per_token, total = _WIDTH * (4 * _WIDTH + 3 * _INNER), 0.0
    previous: Sequence[int] = ()
    for tokens in sorted(segment["tokens"] for episode in episodes for segment in episode["segments"]):
        shared = next(
            (index for index, pair in enumerate(zip(previous, tokens, strict=False)) if pair[0] != pair[1]),
            len(previous),
        )
        total += sum(per_token + 2 * _WIDTH * position for position in range(shared, len(tokens)))
        previous = tokens
    return total


def _write_model(folder: Path, width: int, inner: int, layers: int) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    from benchmarks.toy import chat_format

    shape = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }
    config = AutoConfig.for_model(
        "llama", **shape, vocab_size=264, bos_token_id=None, eos_token_id=1, max_position_embeddings=16384
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    chat_format().save(folder)


if __name__ == "__main__":  # a separate process, since later children would inherit its peak memory
    _write_model(Path(sys.argv[1]), *map(int, sys.argv[2:]))
