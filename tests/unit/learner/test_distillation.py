"""On-policy distillation, with the student's tokenizer and with another."""

import json
import math
import random
from datetime import datetime

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rnowflow.api import ChatOptions
from rnowflow.learner.alignment import project_logprobs, token_boundaries
from rnowflow.learner.teacher import EMPTY_TOKEN_LOGPROB
from rnowflow_plugins.models.chat import TemplateFormat
from tests.support.agents import write_agent
from tests.support.projects import CONFIG, jsonl, metrics, rollouts, row, write_project
from tests.support.tiny import CHAT_TEMPLATE, make_model, make_tokenizer, plain_logprobs

DISTILL = CONFIG.replace(": rl", ": distill") + "teacher:\n  path: ../teacher\n"
PROMPTS = [row(f"question {n}", rewards=[]) for n in range(8)]


def other_tokenizer():
    """Return a tokenizer of the student's size whose ids mean other tokens, and which merges other pairs."""
    merges = [("y", "e"), ("ye", "s"), ("b", "c")]
    pieces = [
        "<|end|>",
        "<|start|>",
        *sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=True),
        *map("".join, merges),
    ]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(pieces[:2])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=f"Hi{CHAT_TEMPLATE}")


def save_teacher(folder, tokenizer):
    model = make_model("qwen3")
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids("<|end|>")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def test_spans_end_where_both_tokenisations_do():
    student, teacher = make_tokenizer(), other_tokenizer()
    text = "yes abc é"
    ends = [token_boundaries(tokenizer.encode(text), tokenizer.decode, text) for tokenizer in (student, teacher)]
    # y e s _ ab c _ (two bytes), against yes _ a bc _ (two bytes)
    projected = project_logprobs([-1.0] * 9, ends[0], [-6, -2, -3, -5, -1, -2, -4], ends[1])
    assert projected == [-2, -2, -2, -2, -4, -4, -1, -3, -3]


@pytest.mark.parametrize("seed", range(20))
def test_the_teachers_total_is_kept_whatever_bytes_the_student_sampled(seed):
    rng, options = random.Random(seed), ChatOptions(now=datetime(2020, 1, 1))
    student, teacher = (
        TemplateFormat(tokenizer, [], options) for tokenizer in (make_tokenizer(), other_tokenizer())
    )
    tokens = [
        token for _ in range(12) for token in rng.choice([[rng.randrange(4, 300)], student.encode("yes 日abc")])
    ]
    text = student.decode(tokens)
    teacher_tokens = teacher.encode(text)
    student_logprobs, teacher_logprobs = [-rng.random() for _ in tokens], [-rng.random() for _ in teacher_tokens]
    projected = project_logprobs(
        student_logprobs,
        token_boundaries(tokens, student.decode, text),
        teacher_logprobs,
        token_boundaries(teacher_tokens, teacher.decode, text),
    )
    assert len(projected) == len(tokens)
    assert sum(projected) == pytest.approx(sum(teacher_logprobs))


def test_a_teacher_of_the_same_vocabulary_scores_the_sampled_ids_across_turns(rnowflow, tmp_path, tiny_model):
    teacher = save_teacher(tmp_path / "teacher", make_tokenizer())
    project = write_agent(tmp_path / "project", "@tool\ndef add(a: int): ...", tiny_model, rows=PROMPTS[:1])
    turns = "rollout.max_turns=2", "rollout.termination_policy=max_turns", "rollout.temperature=0.7"
    rnowflow("-d", project, "algo=distill", "teacher.path=teacher", *turns, "run.dir=run")
    gaps = []
    for episode in rollouts(tmp_path / "run"):
        (segment,) = episode["segments"]
        expected = plain_logprobs(teacher, segment["tokens"], segment["sampled"], 0.7)
        torch.testing.assert_close(torch.tensor(episode["teacher_logprobs"]), expected, atol=1e-4, rtol=0)
        gaps += (torch.tensor(segment["logprobs"]) - expected).tolist()
    assert metrics(tmp_path / "run")[0]["teacher/kl"] == pytest.approx(sum(gaps) / len(gaps), abs=1e-4)
    assert '"add"' in make_tokenizer().decode([token for token in segment["tokens"] if token < 261])


def test_a_teacher_whose_ids_mean_other_tokens_scores_the_text_of_each_turn(rnowflow, tmp_path, tiny_model):
    tokenizer, student = other_tokenizer(), make_tokenizer()
    teacher = save_teacher(tmp_path / "teacher", tokenizer)
    project = write_project(tmp_path / "project", tiny_model, rows=PROMPTS[:2], config=DISTILL)
    turns = "rollout.max_turns=2", "rollout.termination_policy=max_turns", "rollout.max_tokens=40"
    assert "another tokenizer" in rnowflow("-d", project, *turns, "run.dir=run").err

    stops = 0
    for episode in rollouts(tmp_path / "run"):
        (segment,), total = episode["segments"], 0
        cut = next(
            index for index, position in enumerate(segment["sampled"]) if position != segment["sampled"][0] + index
        )
        for history, sampled in ((1, segment["sampled"][:cut]), (3, segment["sampled"][cut:])):
            ids = [segment["tokens"][index] for index in sampled]
            total += EMPTY_TOKEN_LOGPROB * sum(token >= len(student) for token in ids)
            stops += (stopped := ids[-1] in (2, 3))
            text = student.decode([token for token in ids[: len(ids) - stopped] if token < len(student)])
            prompt = tokenizer.apply_chat_template(episode["messages"][:history], add_generation_prompt=True)[
                "input_ids"
            ]
            tokens = [*prompt, *tokenizer.encode(text), *[0] * stopped]
            total += plain_logprobs(teacher, tokens, range(len(prompt), len(tokens))).sum().item()
        assert math.fsum(episode["teacher_logprobs"]) == pytest.approx(total, abs=1e-2)
    assert stops


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", [make_tokenizer, other_tokenizer])
def test_a_student_learns_a_teachers_habit_with_no_reward(tokenizer, rnowflow, tmp_path, tiny_model):
    save_teacher(tmp_path / "untrained", tokenizer())
    rng = random.Random(0)
    lessons = [
        {
            "messages": [
                *prompt["messages"],
                {"role": "assistant", "content": "".join(rng.choices("0123456789", k=8))},
            ]
        }
        for prompt in PROMPTS * 20
    ]
    write_project(tmp_path / "lessons", tmp_path / "untrained", rows=lessons)
    rnowflow("-d", "lessons", "algo=sft", "model.tuning=full", "data.batch_size=8", "run.dir=teacher")

    project = write_project(
        tmp_path / "project", tiny_model, rows=PROMPTS, config=DISTILL, files={"eval.jsonl": jsonl(PROMPTS)}
    )
    (project / "rewards.py").unlink()
    sizes = (
        "data.batch_size=8",
        "data.group_size=8",
        "trainer.num_epochs=15",
        "model.tuning=full",
        "rollout.max_tokens=3",
    )
    result = rnowflow("-d", project, *sizes, "trainer.learning_rate=0.01", "run.dir=run")
    before, after = (
        json.loads(file.read_text())["teacher/kl"] for file in sorted((tmp_path / "run/evals").iterdir())
    )
    first, last = (
        "".join(episode["messages"][-1]["content"] for episode in rollouts(tmp_path / "run", step))
        for step in (1, 15)
    )
    assert after < before / 2
    assert sum(map(str.isdigit, first)) < 30 < 100 < sum(map(str.isdigit, last))
    assert "Held-out reverse KL" in result.out
    assert "teacher KL" in result.err


@pytest.mark.slow
def test_a_teacher_that_is_the_student_leaves_only_the_task_reward(rnowflow, project, tmp_path, tiny_model):
    rnowflow("-d", project, "algo=distill", f"teacher.path={tiny_model}", "trainer.max_steps=1", "run.dir=mixed")
    rnowflow("-d", project, "algo=dapo", "algorithm.overlong_share=0", "trainer.max_steps=1", "run.dir=task")
    (mixed,), (task,) = metrics(tmp_path / "mixed"), metrics(tmp_path / "task")
    assert mixed["teacher/kl"] == pytest.approx(0, abs=1e-5)
    assert mixed["grad_norm"] == pytest.approx(task["grad_norm"], rel=1e-3)


def test_tools_are_offered_only_to_an_agentic_project(rnowflow, tmp_path):
    write_agent(tmp_path, "@tool\ndef add(a: int): ...", rows=PROMPTS)
    arguments = "check", "algo=distill", "teacher.path=a/b", "rollout.max_turns=1"
    assert "The tools are not offered" in rnowflow(*arguments).err
    assert "The tools are not offered" not in rnowflow(*arguments, "teacher.agentic=true").err
