"""SFT and continued pretraining."""

import asyncio
import json
from datetime import datetime

import pytest
import torch

from rnowflow.api import ChatOptions
from rnowflow.project.load import load_project
from rnowflow.runtime.rollouts import make_demonstrations
from rnowflow_plugins.models.chat import TemplateFormat
from tests.support.agents import write_agent
from tests.support.projects import CONFIG, jsonl, metrics, rollouts, write_project
from tests.support.tiny import CHAT_TEMPLATE, make_model, make_tokenizer, plain_logprobs

SFT = CONFIG.replace(": rl", ": sft").replace("rollout:\n  max_tokens: 6\n", "")
MIDTRAIN = SFT.replace(": sft", ": midtrain")
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


def conversation_row(*texts, **fields):
    roles = ["user", "assistant"] * len(texts)
    return {
        "messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)],
        **fields,
    }


def episodes(folder, chat, context=4096, overrides=()):
    project = load_project(folder, overrides)
    return asyncio.run(make_demonstrations(project, chat, context).group(project.train[0])).episodes


def make_chat(template=CHAT_TEMPLATE, **options):
    return TemplateFormat(make_tokenizer(template, **options), [], ChatOptions(now=datetime(2020, 1, 1)))


def taught(chat, episode):
    return [
        chat.decode([segment.tokens[position] for position in segment.sampled]) for segment in episode.segments
    ]


def test_only_assistant_turns_are_taught_each_with_its_end(tmp_path):
    conversation = conversation_row("q1", "a1", "q2", "a2", "q3", "a3", "unanswered")
    conversation["messages"][3]["weight"] = 0
    chat = make_chat()
    (episode,) = episodes(write_project(tmp_path, rows=[conversation], config=SFT), chat)
    assert taught(chat, episode) == ["a1<|end|>a3<|end|>"]
    assert (
        episode.segments[0].tokens == chat.render(conversation["messages"][:6])[: len(episode.segments[0].tokens)]
    )


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"loss_weight": 0}])
def test_a_turn_that_is_marked_as_context_is_not_taught(mark, tmp_path):
    conversation = conversation_row("q1", "a1", "q2", "a2")
    conversation["messages"][1] |= mark
    chat = make_chat()
    (episode,) = episodes(write_project(tmp_path, rows=[conversation], config=SFT), chat)
    assert taught(chat, episode) == ["a2<|end|>"]


def test_a_base_model_is_taught_to_stop(tmp_path):
    chat = make_chat(None)
    (episode,) = episodes(
        write_project(tmp_path, rows=[conversation_row("q1", "a1", "q2", "a2")], config=SFT), chat
    )
    assert taught(chat, episode) == [" a1<|eos|>", " a2<|eos|>"]


@pytest.mark.parametrize("schemas", ["in the row", "in tools.py"])
def test_tool_calls_are_taught_and_their_results_are_not(schemas, tmp_path):
    messages = conversation_row("q", None, "3", "It is 3.")["messages"]
    messages[1]["tool_calls"], messages[2] = [CALL], {"role": "tool", "tool_call_id": "1", "content": "3<|end|>"}
    row_tools = {"tools": [{"type": "function", "function": {"name": "add", "description": "Sums."}}]}
    tools = "" if schemas == "in the row" else "@tool(sandbox=True)\ndef add(a: int):\n    'Sums.'"
    write_agent(tmp_path, tools, rows=[{"messages": messages} | ({} if tools else row_tools)])
    chat = make_chat()
    (episode,) = episodes(tmp_path, chat, overrides=["algo=sft"])
    assert taught(chat, episode) == [
        '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call><|end|>It is 3.<|end|>'
    ]
    assert "Sums." in chat.decode(episode.segments[0].tokens)
    assert episode.segments[0].tokens.count(2) == 5  # one end for each message, the system's included


def test_each_turn_is_taught_after_the_history_that_the_template_would_show(tmp_path):
    forgetful = "{{ m.content.split('|')[-1] if m.role == 'assistant' and not loop.last else m.content }}"
    chat = make_chat(CHAT_TEMPLATE.replace("{{ m.content }}", forgetful))
    (episode,) = episodes(
        write_project(tmp_path, rows=[conversation_row("q1", "hm|a1", "q2", "so|a2")], config=SFT), chat
    )
    assert taught(chat, episode) == ["hm|a1<|end|>", "so|a2<|end|>"]
    assert "hm" not in chat.decode(episode.segments[1].tokens)


@pytest.mark.parametrize("context", [2, 7, 41, 42, 43])
def test_a_long_text_is_chunked_so_that_every_token_is_taught_once(context, tmp_path):
    text, chat = "é, and <|end|> is mere text; a b" + "c" * 7, make_chat(adds_bos=True)
    chunks = [
        episode.segments[0]
        for episode in episodes(write_project(tmp_path, rows=[{"text": text}], config=MIDTRAIN), chat, context)
    ]
    tokens = [chunk.tokens[position] for chunk in chunks for position in chunk.sampled]
    assert (chunks[0].tokens[0], chat.decode(tokens), tokens.count(2)) == (0, f"{text}<|eos|>", 0)
    assert max(len(chunk.tokens) for chunk in chunks) <= context


@pytest.mark.slow
def test_the_loss_and_the_gradient_of_packed_rows_equal_trls(rnowflow, tmp_path, tiny_model):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows = [
        conversation_row("q", "a"),
        conversation_row("q", "and more", "why", "so"),
        conversation_row("other", "x" * 27),
    ]
    project = write_project(
        tmp_path / "project", tiny_model, rows=rows, config=SFT, files={"eval.jsonl": jsonl(rows)}
    )
    rnowflow("-d", project, "data.batch_size=3", "model.tuning=full", "run.dir=run")

    marked = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% else %}"
    tokenizer = make_tokenizer(
        CHAT_TEMPLATE.replace("{{ m.content }}<|end|>", marked + "{{ m.content }}<|end|>{% endif %}{{ '' }}")
    )
    config = SFTConfig("trl", use_cpu=True, bf16=False, report_to="none", assistant_only_loss=True)
    trainer = SFTTrainer(
        make_model(attention_dropout=0.0),
        config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(trainer.model.parameters()))])

    (step,) = metrics(tmp_path / "run")
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), gradient.norm().item()), rel=1e-5)
    moments = torch.load(tmp_path / "run/checkpoints/step-000001/optimizer.pt")["state"].values()
    first_moment = torch.cat([state["exp_avg"].flatten() for state in moments])
    torch.testing.assert_close(first_moment / first_moment.norm(), gradient / gradient.norm())
    assert json.loads((tmp_path / "run/evals/step-000000.json").read_text())["loss"] == pytest.approx(step["loss"])


@pytest.mark.parametrize(
    ("config", "example"),
    [(SFT, lambda n: conversation_row(f"q{n}", "yes sir")), (MIDTRAIN, lambda n: {"text": "yes sir " * n})],
    ids=["sft", "midtrain"],
)
def test_it_learns_and_reports_the_validation_loss(config, example, rnowflow, tmp_path, tiny_model):
    project = write_project(
        tmp_path / "project", tiny_model, rows=[example(n) for n in range(2, 12)], config=config
    )
    overrides = "data.val_split=0.2", "trainer.num_epochs=6", "trainer.eval_step=12", "model.qlora_rank=16"
    result = rnowflow("-d", project, *overrides, "rollout.max_context_window=40", "run.dir=run")
    first, middle, last = (
        json.loads(file.read_text())["loss"] for file in sorted((tmp_path / "run/evals").iterdir())
    )
    assert first - 2.5 > middle > last
    assert f"{first:.4f} before, {last:.4f} after" in result.out
    assert "step 24/24  loss" in result.err
    assert rnowflow("eval", "-m", "run", "--json").json["loss"] == pytest.approx(last)


@pytest.mark.slow
def test_rl_goes_on_from_sft_with_it_as_the_reference(rnowflow, project, tmp_path):
    from peft import AutoPeftModelForCausalLM

    (project / "lessons.jsonl").write_text(jsonl([conversation_row("q", "yes")] * 4))
    rnowflow("-d", project, "algo=sft", "data.train_file=lessons.jsonl", "run.dir=first")
    assert "pass@1" in rnowflow("eval", "-d", project, "-m", "first", "--json").json
    rnowflow("-d", project, "model.path=first", "run.dir=second")
    (segment,) = rollouts(tmp_path / "second")[0]["segments"]
    expected = plain_logprobs(
        AutoPeftModelForCausalLM.from_pretrained("first/model").eval(), segment["tokens"], segment["sampled"]
    )
    torch.testing.assert_close(torch.tensor(segment["logprobs"]), expected, atol=1e-4, rtol=0)
    assert [step["kl"] > 0 for step in metrics(tmp_path / "second")] == [False, True, True]


def test_a_row_that_truncation_leaves_no_label_is_reported_and_all_such_are_an_error(
    rnowflow, tmp_path, tiny_model
):
    rows = [conversation_row("x" * 99, "lost"), conversation_row("q", "y" * 99), conversation_row("q", "whole")]
    project = write_project(tmp_path / "project", tiny_model, rows=rows, config=SFT)
    output = rnowflow("-d", project, "rollout.max_context_window=40", "data.batch_size=3", "run.dir=run").err
    assert "train.jsonl:1: the context window of 40 tokens ends before" in output
    assert "train.jsonl:2: the row is cut" in output
    (step,) = metrics(tmp_path / "run")
    assert (step["episodes/errors"], step["episodes/truncated"], step["tokens/trained"]) == (1, 1, 20 + 6)
    assert "none of the first 3 rows" in rnowflow("-d", project, "rollout.max_context_window=9", status=2).err


@pytest.mark.parametrize(
    ("config", "broken", "message"),
    [
        (SFT, conversation_row("only a question"), "no assistant turn"),
        (SFT, conversation_row("q", "a", tools=["missing"]), "unknown tool 'missing'"),
        (MIDTRAIN, conversation_row("q", "a"), "`text` is missing"),
        (MIDTRAIN, {"text": " "}, "`text` is missing, empty"),
    ],
    ids=["no reply", "tool", "no text", "blank"],
)
def test_a_row_of_the_wrong_kind_is_named(config, broken, message, rnowflow, tmp_path):
    write_project(tmp_path, rows=[broken], config=config)
    assert message in rnowflow("check", status=2).err


def test_the_validation_loss_covers_all_of_a_long_text(rnowflow, tmp_path, tiny_model):
    write_project(tmp_path, tiny_model, rows=[{"text": "x" * 100}])
    assert rnowflow("eval", "algo=midtrain", "rollout.max_context_window=32", "--json").json["tokens"] == 100
