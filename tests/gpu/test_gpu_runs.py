"""Whole runs on a CUDA device, in the precision that it gets by default."""

from importlib.util import find_spec
from statistics import fmean

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from tests.gpu.test_gpu import pytestmark  # noqa: F401
from tests.support.clusters import needs_isolation
from tests.support.pictures import encoded, image_part, noise
from tests.support.projects import CONFIG, jsonl, metrics, rollouts, row, write_project
from tests.support.tiny import make_model, make_tokenizer, plain_logprobs
from tests.support.tiny_vision import write_model

LEARNING = [
    *("data.batch_size=5", "data.group_size=8", "trainer.num_epochs=12", "model.qlora_rank=16"),
    *("trainer.learning_rate=0.01", "rollout.temperature=0.5", "rollout.reward_workers=1"),
]
ON_TORCH = CONFIG.replace("rollout:\n", "rollout:\n  engine: torch\n")
VLLM = pytest.param("vllm", marks=pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM"))
ROUNDING = 0.05  # of a log-probability in bfloat16, on average


def saved_model(folder, **changes):
    make_model("qwen3", hidden_size=64, intermediate_size=64, head_dim=64, **changes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def project(tmp_path):
    files = {"eval.jsonl": jsonl([row("held out")])}
    return write_project(tmp_path / "project", saved_model(tmp_path / "base"), config=ON_TORCH, files=files)


def assert_learns(run):
    steps = metrics(run)
    assert steps[0]["reward/mean"] < 0.3
    assert fmean(step["reward/mean"] for step in steps[-2:]) > 0.7
    assert max(step["logprob/mean_gap"] for step in steps) < 2 * ROUNDING  # the temperature doubles it


@pytest.mark.parametrize("choice", ["algo=grpo", "algo=gspo", "algo=ppo", "model.tuning=qlora"])
def test_a_run_learns(choice, rnowflow, project, tmp_path):
    assert "on cuda in" in rnowflow("-d", project, choice, *LEARNING, "runtime=local", "run.dir=run").err
    assert_learns(tmp_path / "run")


@pytest.mark.cluster
@needs_isolation
@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize("engine", ["torch", VLLM])
def test_a_run_on_ray_learns(engine, staleness, spawn, project, tmp_path):
    choices = "runtime=ray", f"rollout={engine}", f"rollout.max_staleness={staleness}"
    process = spawn("-d", project, *LEARNING, *choices, "run.dir=run")
    output = process.communicate(timeout=300)[0]
    assert (process.returncode, " GPU in all" in output) == (0, True), output
    assert fmean(step["reward/mean"] for step in metrics(tmp_path / "run")[-2:]) > 0.7


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_a_resumed_run_samples_from_the_model_that_it_saved(tuning, rnowflow, project, tmp_path):
    rnowflow("-d", project, f"model.tuning={tuning}", "trainer.max_steps=2", "runtime=local", "run.dir=run")
    loader = AutoModelForCausalLM if tuning == "full" else AutoPeftModelForCausalLM
    saved = loader.from_pretrained(tmp_path / "run/model", dtype=torch.float32).eval()
    rnowflow("resume", "run", "~trainer.max_steps")

    def gap(model):
        segments = [segment for episode in rollouts(tmp_path / "run", 3) for segment in episode["segments"]]
        logprobs = [plain_logprobs(model, segment["tokens"], segment["sampled"]) for segment in segments]
        return (
            (
                torch.cat(logprobs)
                - torch.tensor([logprob for segment in segments for logprob in segment["logprobs"]])
            )
            .abs()
            .mean()
        )

    assert gap(saved) < ROUNDING < gap(AutoModelForCausalLM.from_pretrained(tmp_path / "base"))


def test_distillation_over_two_turns_nears_the_teacher(rnowflow, project, tmp_path):
    teacher = saved_model(tmp_path / "teacher", initializer_range=0.02)
    turns = "rollout.max_turns=2", "rollout.termination_policy=max_turns"
    settings = "algo=distill", f"teacher.path={teacher}", "runtime=local", "run.dir=run"
    rnowflow("-d", project, *LEARNING, *turns, *settings)
    first, *_, last = metrics(tmp_path / "run")
    assert last["teacher/kl"] < 0.7 * first["teacher/kl"]


def test_supervised_training_gives_a_cpus_losses(rnowflow, project, tmp_path):
    rows = [
        {"messages": [*row(f"q {index}")["messages"], {"role": "assistant", "content": "ab"}]}
        for index in range(6)
    ]
    for name in ("train.jsonl", "eval.jsonl"):
        (project / name).write_text(jsonl(rows))
    for device in ("cuda", "cpu"):
        rnowflow("-d", project, "algo=sft", f"runtime.device={device}", "runtime=local", f"run.dir={device}")
    gpu_losses, cpu_losses = ([step["loss"] for step in metrics(tmp_path / device)] for device in ("cuda", "cpu"))
    assert gpu_losses == pytest.approx(cpu_losses, rel=0.05)
    assert gpu_losses[-1] < gpu_losses[0]


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl_moe"])
def test_a_vision_model_trains_on_images(kind, rnowflow, tmp_path):
    rows = [row([image_part("a.png"), {"type": "text", "text": text}]) for text in ("What?", "Why?")]
    base = write_model(tmp_path / "base", kind)
    project = write_project(
        tmp_path / "project", base, rows=rows, config=ON_TORCH, files={"a.png": encoded(noise(0))}
    )
    rnowflow("-d", project, "model.max_image_pixels=4096", "trainer.num_epochs=2", "runtime=local", "run.dir=run")
    for step in metrics(tmp_path / "run"):
        assert step["grad_norm"] > 0
        assert step["logprob/mean_gap"] < ROUNDING
