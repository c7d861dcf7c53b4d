"""Loading models."""

import json
from datetime import datetime

import pytest
import torch
from safetensors.torch import load_file, save_file

from rnowflow.api import ChatOptions, Refused
from rnowflow.modeling import placement
from rnowflow.project.load import load_settings
from rnowflow_plugins.models.causal_lm import CausalLM
from tests.support.checkpoints import slow_except
from tests.support.projects import metrics, rollouts, row, write_project
from tests.support.tiny import make_model, make_tokenizer


@pytest.mark.parametrize("kind", slow_except(["gpt2", "qwen3_moe", "lfm2"], "gpt2"))
def test_a_folder_without_a_preset_or_a_template_trains(kind, rnowflow, tmp_path):
    make_model(kind).save_pretrained(tmp_path / "base")
    make_tokenizer(None).save_pretrained(tmp_path / "base")
    rnowflow("run", "-d", write_project(tmp_path / "project"), "-m", "base", "run.dir=run")
    assert max(step["logprob/max_gap"] for step in metrics(tmp_path / "run")) < 1e-3
    assert rnowflow("eval", "-m", "run", "--json").json["entries"] == 5


def test_a_saved_top_k_does_not_change_sampling(rnowflow, project, tmp_path):
    model = make_model()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=2.0)
    model.save_pretrained(tmp_path / "greedy")
    make_tokenizer().save_pretrained(tmp_path / "greedy")
    rnowflow("run", "-d", project, "trainer.max_steps=1", "run.dir=a")
    rnowflow("run", "-d", project, "trainer.max_steps=1", "run.dir=b", "-m", "greedy")
    assert rollouts(tmp_path / "a") == rollouts(tmp_path / "b")


def test_a_model_that_cannot_fit_is_refused_from_its_config_alone(rnowflow, project, tmp_path):
    config = make_model().config
    config.update({"hidden_size": 16384, "intermediate_size": 65536, "num_hidden_layers": 300})
    config.save_pretrained(tmp_path / "huge")
    make_tokenizer().save_pretrained(tmp_path / "huge")
    error = rnowflow("run", "-d", project, "-m", "huge", status=2).err
    assert "needs about 41" in error  # 967 B parameters of 4 bytes, and 15% more
    assert "a model of at most" in error
    assert not (project / "runs").exists()


def test_a_preset_is_sized_without_its_config_or_weights(rnowflow, project, tiny_model, monkeypatch):
    chat = CausalLM().load_format(str(tiny_model), ChatOptions(now=datetime(2020, 1, 1)))
    monkeypatch.setattr(CausalLM, "load_format", lambda *_: chat)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(placement, "free_memory", lambda device: 20 * 2**30)
    error = rnowflow("-d", project, "algo=grpo", "model=qwen3-8b", "runtime.device=cpu", status=2).err
    assert "Qwen/Qwen3-8B has 8.2 B parameters and needs about 35.6 GiB" in error
    assert "model.dtype=bfloat16, or model.tuning=qlora" in error


def test_a_preset_names_its_model(project):
    assert load_settings(project, ["model=kimi-k2-thinking"]).config.model.path == "moonshotai/Kimi-K2-Thinking"


def test_cuda_is_used_when_present_with_bfloat16(monkeypatch):
    assert placement.choose_device("cpu", "auto") == (torch.device("cpu"), torch.float32)
    with pytest.raises(Refused, match=r"runtime\.device"):
        placement.choose_device("cuda:99", "auto")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert placement.choose_device("auto", "auto") == (torch.device("cuda"), torch.bfloat16)


def test_training_in_bfloat16_keeps_a_float32_adapter(rnowflow, project, tmp_path):
    rnowflow("run", "-d", project, "model.dtype=bfloat16", "run.dir=run")
    adapter = load_file(tmp_path / "run/model/adapter_model.safetensors")
    assert {weight.dtype for weight in adapter.values()} == {torch.float32}
    assert max(step["logprob/max_gap"] for step in metrics(tmp_path / "run")) < 0.2


def test_an_adapter_whose_keys_match_nothing_is_refused(rnowflow, project, tmp_path):
    rnowflow("run", "-d", project, "trainer.max_steps=1", "run.dir=run")
    file = tmp_path / "run/model/adapter_model.safetensors"
    save_file({key.replace("layers", "blocks"): value for key, value in load_file(file).items()}, file)
    assert "doesn't match its base model" in rnowflow("eval", "-m", "run", status=2).err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "can't be loaded"),
        (lambda folder: (folder / "model.safetensors").write_text("cut"), "can't be loaded"),
        (lambda folder: save_file({"x": torch.ones(1)}, folder / "model.safetensors"), "left random"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: (folder / "config.json").write_text(json.dumps({"model_type": "t5"})), "t5 model"),
        (lambda folder: (folder / "config.json").unlink(), "holds no model"),
    ],
)
def test_a_broken_model_folder_is_refused(damage, message, rnowflow, tmp_path):
    make_model().save_pretrained(tmp_path / "broken")
    make_tokenizer().save_pretrained(tmp_path / "broken")
    damage(tmp_path / "broken")
    project = write_project(tmp_path / "project", tmp_path / "broken", rows=[row()])
    assert message in rnowflow("run", "-d", project, status=2).err
