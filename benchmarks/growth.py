"""Time and memory at ten times the usual size, on a model with random weights.

Its layers are wide enough for arithmetic to outweigh overhead, which would flatter every ratio.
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
    usual: dict[str, float] = {}
    for name in ("usual", "group", "prompt", "turns", "rows"):
        size = Size() if name == "usual" else replace(Size(), **{name: 10 * getattr(Size(), name)})
        measured, steps = train(project := size.write(scratch / f"growth-{name}", model), "tracker=none")
        found = {
            "step": median(step["time/step"] for step in steps[1:]),
            "peak_mib": measured.peak_mib,
            "work": _work(project / "run"),
        }
        usual = usual or found
        yield {"larger": name, "step": found["step"], "peak_mib": found["peak_mib"]} | {
            f"{key}_ratio": found[key] / usual[key] for key in found
        }


def many_steps(scratch: Path) -> Results:
    """With MLflow, the doctor and checkpoints, as a run has them."""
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
            "mib": max(mib for at, mib in memory.items() if end - 50 <= at < end),
            "step": median(seconds[end - 50 : end]),
        }


def _work(run: Path) -> float:
    """The multiplications of one pass over the last step's prefix tree."""
    *_, last = sorted((run / "rollouts").iterdir())
    episodes = map(json.loads, last.read_text().splitlines())
    a_token, total = _WIDTH * (4 * _WIDTH + 3 * _INNER), 0.0
    previous: Sequence[int] = ()
    for tokens in sorted(part["tokens"] for episode in episodes for part in episode["segments"]):
        shared = next(
            (at for at, pair in enumerate(zip(previous, tokens, strict=False)) if pair[0] != pair[1]),
            len(previous),
        )
        total += sum(a_token + 2 * _WIDTH * position for position in range(shared, len(tokens)))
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


if __name__ == "__main__":  # in a process of its own, since a child's peak memory starts from its parent's
    _write_model(Path(sys.argv[1]), *map(int, sys.argv[2:]))
