"""Token limits for models that think: the demo and the templates leave room, and too little is refused."""

from pathlib import Path

import pytest

from rnowflow.errors import Refused
from rnowflow.project.load import DEMO, load_settings
from rnowflow.project.thinking import check_room_to_answer
from rnowflow.workflows.templates import templates
from tests.support.families import format_of, tokenizer_of
from tests.support.projects import rollouts, write_project
from tests.support.tiny import make_model


def save_model(folder, family, *, weights=True):
    tokenizer = tokenizer_of(family)
    tokenizer.save_pretrained(folder)
    make_model("qwen3", vocab_size=len(tokenizer)).save_pretrained(folder)
    if not weights:
        (folder / "model.safetensors").write_text("Loading this would fail.")
    return folder


def test_the_demo_and_the_templates_leave_every_kind_of_model_room_to_answer():
    folders = [DEMO, *(DEMO.with_name("templates") / name for name in templates())]
    configs = [load_settings(folder, []).config.rollout for folder in folders]
    for family in ("qwen3", "gpt_oss", "kimi", "deepseek_r1", "deepseek_v3.1", "smollm2", "base"):
        chats = {mode: format_of(family, reasoning_mode=mode) for mode in (None, "least")}
        assert chats["least"].thinks == (family in ("gpt_oss", "kimi", "deepseek_r1"))
        for config in (config for config in configs if config.max_tokens):
            check_room_to_answer(config, chat := chats[config.reasoning_mode])
            tokens = config.turn_tokens(chat.thinks)
            assert tokens >= 1024 if chat.thinks else tokens == config.max_tokens


@pytest.mark.parametrize(
    ("family", "limit", "prompt_end"), [("qwen3", 16, "</think>\n\n"), ("deepseek_r1", 24, "<think>\n")]
)
def test_only_a_model_that_cannot_stop_thinking_gets_more_tokens(family, limit, prompt_end, rnowflow, tmp_path):
    small = "trainer.max_steps=1", "data.batch_size=1", "data.group_size=2", "data.eval_file=false", "tracker=none"
    limits = "rollout.thinking_tokens=8", "rollout.ignore_eos=true"
    rnowflow("run", "-m", save_model(tmp_path / "base", family), *small, *limits, "run.dir=run")
    for episode in rollouts(tmp_path / "run"):
        (segment,) = episode["segments"]
        assert len(segment["sampled"]) == limit
        assert tokenizer_of(family).decode(segment["tokens"][:-limit]).endswith(prompt_end)


@pytest.mark.parametrize(
    "command",
    [
        ["run"],
        ["eval"],
        ["test"],
        ["check", "--rollouts"],
        ["generate", "-o", "lessons.jsonl", "-m", "base"],
    ],
    ids=" ".join,
)
def test_too_few_tokens_are_refused_before_the_weights_load(command, rnowflow, tmp_path):
    write_project(tmp_path, save_model(tmp_path / "base", "qwen3", weights=False))
    Path("eval.jsonl").write_text(Path("train.jsonl").read_text().replace("question", "other"))
    stderr = rnowflow(*command, status=2).err
    assert "rollout.max_tokens=6 leaves no room for an answer" in stderr
    assert "rollout.thinking_tokens=2048" in stderr
    assert "rollout.reasoning_mode=disabled" in stderr
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(
    ("family", "overrides", "fix"),
    [
        ("gpt_oss", [], "raise rollout.max_tokens by as much$"),
        ("kimi", ["rollout.max_tokens=255"], "rollout.thinking_tokens=2048"),
        ("deepseek_v3.1", ["rollout.reasoning_mode=high"], "rollout.reasoning_mode=disabled"),
        ("qwen3", ["~rollout.max_tokens", "rollout.max_context_window=128"], "rollout.max_context_window=4096"),
        ("qwen3", ["rollout.thinking_tokens=2048", "rollout.max_context_window=128"], "max_context_window=4096"),
        ("qwen3", ["rollout.reasoning_mode=disabled"], None),
        ("qwen3", ["rollout.max_tokens=256"], None),
        ("qwen3", ["~rollout.max_tokens"], None),
        ("gpt_oss", ["rollout.thinking_tokens=64"], None),
        ("qwen3_instruct", [], None),
    ],
)
def test_the_fix_suits_the_model_and_the_limit(family, overrides, fix, tmp_path):
    config = load_settings(write_project(tmp_path), overrides).config.rollout
    chat = format_of(family, reasoning_mode=config.reasoning_mode)
    if fix is None:
        check_room_to_answer(config, chat)
        return
    with pytest.raises(Refused, match=fix):
        check_room_to_answer(config, chat)
