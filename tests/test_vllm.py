"""What only vLLM does: teachers, tensor parallelism, saved adapters, and its share of a GPU."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from clusters import needs_isolation
from projects import metrics, rollouts, write_project
from rnowflow.api import ServedModel
from rnowflow.modeling.adapter import Adapter
from rnowflow_plugins.engines.vllm import VllmEngine
from rnowflow_plugins.engines.vllm.arguments import engine_arguments
from test_ray import traced
from tiny import WIDE_HEADS, make_model, make_policy, make_tokenizer, plain_logprobs

SMALL = "rollout=vllm", "rollout.cache_gib=0.05", "rollout.max_context_window=256"


@pytest.fixture
def project(tmp_path):
    make_model(**WIDE_HEADS).save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    return write_project(tmp_path / "project", tmp_path / "model")


@pytest.mark.vllm
@pytest.mark.cluster
@needs_isolation
def test_a_run_on_ray_with_a_vllm_teacher_follows_the_learner_and_stays_on_loopback(project, rnowflow, tmp_path):
    rnowflow("-d", project, "run.dir=teacher")
    said, outside = traced(
        "-d", project, *SMALL, "algo=distill", "teacher.path=teacher", "teacher.engine=vllm", "run.dir=run"
    )
    assert "Using runtime=ray, since vllm samples" in said
    assert outside == []
    assert [step["logprob/max_gap"] < 2e-4 for step in metrics(tmp_path / "run")] == [True] * 3

    teacher = make_model(**WIDE_HEADS)
    Adapter.saved(teacher, tmp_path / "teacher/model")
    for episode in rollouts(tmp_path / "run", 3):
        (segment,) = episode["segments"]
        expected = plain_logprobs(teacher.eval(), segment["tokens"], segment["sampled"]).detach()
        torch.testing.assert_close(torch.tensor(episode["teacher_logprobs"]), expected, atol=2e-4, rtol=0)

    served, loaded = (
        rnowflow("eval", "-d", project, "-m", "teacher", "-t", "0", "--json", *engine).json
        for engine in (SMALL, ())
    )
    assert served["samples"] == loaded["samples"]


@pytest.mark.vllm
@pytest.mark.thorough
def test_a_model_spread_over_two_processes_takes_full_weights(project, spawn, tmp_path):
    run = spawn(
        "-d",
        project,
        *SMALL,
        "runtime=local",
        "runtime.threads=1",
        "rollout.tensor_parallel=2",
        "model.tuning=full",
        "run.dir=run",
    )
    said = run.communicate(timeout=400)[0]
    assert run.returncode == 0, said
    assert [step["logprob/max_gap"] < 1e-3 for step in metrics(tmp_path / "run")] == [True] * 3


def test_without_a_plan_its_share_of_a_gpu_depends_on_who_else_is_there(monkeypatch, tiny_model):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (62 << 30, 80 << 30))  # beside Qwen3-8B's learner
    skeleton = make_policy()[0].model
    model = ServedModel(
        path=str(tiny_model),
        adapter=None,
        skeleton=skeleton,
        chat=SimpleNamespace(),
        device=torch.device("cuda"),
        context=99,
    )
    in_turn, at_once = (
        engine_arguments(VllmEngine(), replace(model, sharing=one)) for one in ("in_turn", "at_once")
    )
    assert (in_turn["enable_sleep_mode"], in_turn["gpu_memory_utilization"]) == (True, 0.62)
    assert (at_once["enable_sleep_mode"], at_once["gpu_memory_utilization"]) == (False, 0.31)
    assert engine_arguments(VllmEngine(gpu_share=0.5), model)["gpu_memory_utilization"] == 0.5
    assert in_turn["max_lora_rank"] == 8


def test_without_vllm_its_engine_is_refused_before_ray_starts(rnowflow, project, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert "pip install" in rnowflow("-d", project, "rollout=vllm", status=2).err
