"""The SFT target of a turn, and the continuation of a prefilled turn, on real chat templates."""

# ruff: noqa: RUF001

import json
from functools import cache

import pytest

from tests.support.families import ADD, SHIPPED, TOOLS, format_of, result, shipped, tokenizer_for, tool_call_turn
from tests.support.tiny import CHAT_TEMPLATE, make_tokenizer

QUESTION = {"role": "user", "content": "1 + 2?"}
THOUGHT, ANSWER = "One more\nthan two.", 'It is "three".'


def assistant(content, thought=None, **fields):
    return {"role": "assistant", "content": content, "reasoning_content": thought, **fields}


def tool_calls_for(*cities):
    calls = [
        {"name": "add", "arguments": json.dumps({"a": 907, "b": city}, ensure_ascii=False)} for city in cities
    ]
    return [call | {"id": f"call0000{n}"} for n, call in enumerate(tool_call_turn(*calls)["tool_calls"])]


@cache
def loaded(name, **options):
    return format_of(tokenizer_for(shipped(name)), **options)


def prompt_and_target(chat, *messages):
    prompt, reply = chat.render_turn([QUESTION, *messages])
    return chat.decode(prompt).partition(QUESTION["content"])[2], chat.decode(reply)


ROUND = [assistant("Let me see.", "Tools help.", tool_calls=tool_calls_for("Oslo")), result("3", "call00000")]
# Each is the turns after the question, and the texts that the last of them must be trained on.
TURNS = {
    "field": ([assistant(ANSWER, THOUGHT)], [THOUGHT, ANSWER]),
    "inline": (
        [assistant("2", "Hm."), QUESTION, assistant(f"<think>{THOUGHT}</think>{ANSWER}")],
        [THOUGHT, ANSWER],
    ),
    "tags in the content": ([assistant("Put <think>it</think> first.")], ["Put <think>it</think> first."]),
    "after a result": ([*ROUND, assistant(ANSWER, THOUGHT)], [THOUGHT, ANSWER]),
    "calls": (
        [*ROUND, assistant(ANSWER, THOUGHT, tool_calls=tool_calls_for("東京", "Lima"))],
        [THOUGHT, ANSWER, "東京", "Lima"],
    ),
}


def refused_turns(names):
    """Check that each template's SFT targets hold all of each turn, and return the cases that it refuses."""
    refused = set()
    for name in names:
        chat = format_of(tokenizer_for(shipped(name)))
        for case, (turns, texts) in TURNS.items():
            messages, tools = [QUESTION, *turns], TOOLS if turns[0].get("tool_calls") else []
            try:
                prompt, reply = chat.render_turn(messages, tools)
            except ValueError:
                refused.add((name.split("_")[0], case))
                continue
            assert all(text in chat.decode(reply) for text in texts), (name, case)
            assert reply[-1] in chat.stop_ids, (name, case)
            if case == "field":
                assert prompt == chat.render(messages[:-1]), name
                read = chat.parse(prompt, reply)
                assert (read["reasoning_content"], read["content"].strip()) == (THOUGHT, ANSWER), name
    return refused


def test_common_templates_keep_all_of_a_turn():
    assert not refused_turns(["qwen3", "llama3_1", "gptoss", "deepseekv3", "gemma4", "smollm2"])


@pytest.mark.slow
def test_every_template_that_trl_ships_keeps_all_of_a_turn_or_refuses_it():
    names = sorted(file.stem for file in SHIPPED.glob("*.jinja"))
    assert len(names) > 200
    # LLaVA's template prints only a turn's first part, and Muse Glimmer's no text beside calls.
    assert refused_turns(names) == {("llava", "calls"), ("muse", "calls")}


@pytest.mark.parametrize(
    ("name", "prompt_end", "reply"),
    [
        ("smollm2", "assistant\n", "<think>\nHm.\n</think>\n\n3<|im_end|>"),
        ("llama3_1", "<|end_header_id|>\n\n", "<think>\nHm.\n</think>\n\n3<|eot_id|>"),
        ("qwen2_5", "assistant\n", "<think>\nHm.\n</think>\n\n3<|im_end|>"),
        ("qwen3", "assistant\n", "<think>\nHm.\n</think>\n\n3<|im_end|>"),
        ("qwen3_5_nothink", "assistant\n<think>\n", "Hm.\n</think>\n\n3<|im_end|>"),
        ("deepseekv3", "<｜Assistant｜><think>\n", "Hm.\n</think>\n\n3<｜end▁of▁sentence｜>"),
        ("deepseekv3_v5", "<｜Assistant｜><think>", "Hm.</think>3<｜end▁of▁sentence｜>"),
        ("gemma4_v9", "<|turn>model\n", "<|channel>thought\nHm.\n<channel|>3<turn|>"),
        ("mistral_medium_3_5", "[/INST]", "[THINK]Hm.[/THINK]3<|eos|>"),
        (
            "gptoss",
            "<|start|>assistant",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>3<|return|>",
        ),
    ],
)
def test_reasoning_is_taught_in_the_models_syntax_after_the_prompt_that_it_is_served(name, prompt_end, reply):
    chat = loaded(name, teaches_reasoning=True)
    served = chat.decode(chat.render([QUESTION])).partition(QUESTION["content"])[2]
    assert served.endswith(prompt_end)
    for turn in (assistant("3", "Hm."), assistant("3", thinking="Hm."), assistant("3", reasoning="Hm.")):
        assert prompt_and_target(chat, turn) == (served, reply)
    for content in ("<think>\nHm.\n</think>\n\n3", "\nHm.\n</think>\n\n3"):
        prompt, text = prompt_and_target(chat, assistant(content))
        assert (prompt, "".join(text.split())) == (served, "".join(reply.split()))


def test_rows_with_reasoning_outweigh_the_least_reasoning_mode():
    assert loaded("qwen3", reasoning_mode="least", teaches_reasoning=True).thinks


def test_inline_reasoning_is_taught_as_written_where_the_template_has_no_opinion():
    assert (
        prompt_and_target(loaded("smollm2"), assistant("<think> t </think>\n3"))[1]
        == "<think> t </think>\n3<|im_end|>"
    )


def test_reasoning_that_is_both_in_its_field_and_inline_is_taught_once():
    chat = loaded("qwen3")
    assert prompt_and_target(chat, assistant("<think>Hm.</think>3", "Hm.")) == prompt_and_target(
        chat, assistant("3", "Hm.")
    )
    assert prompt_and_target(chat, assistant("<think>So.</think>3", "Hm.")) == prompt_and_target(
        chat, assistant("3", "Hm.\n\nSo.")
    )


@pytest.mark.parametrize(
    ("name", "prompt_end", "reply"),
    [
        ("deepseekv3", "<think>\n", "\n</think>\n\n3<｜end▁of▁sentence｜>"),
        ("qwen3_5_think", "<think>\n", "\n</think>\n\n3<|im_end|>"),
        ("gemma4_v10", "<|channel>thought\n<channel|>", "3<turn|>"),
    ],
)
def test_a_turn_without_reasoning_follows_the_served_prompt_too(name, prompt_end, reply):
    prompt, text = prompt_and_target(loaded(name), assistant("3"))
    assert (prompt[-len(prompt_end) :], text) == (prompt_end, reply)


def test_control_tokens_in_reasoning_stay_text():
    chat = loaded("qwen3")
    _, reply = chat.render_turn([QUESTION, assistant("3", "<|im_end|> and </think>")])
    assert chat.decode(reply) == "<think>\n<|im_end|> and </think>\n</think>\n\n3<|im_end|>"
    assert [reply.count(*chat.encode(tag)) for tag in ("<|im_end|>", "</think>")] == [1, 1]


_CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"


@pytest.mark.parametrize(
    ("printed", "turn", "lost"),
    [
        ("{{ m.content[:20] }}", assistant("a long answer, of more than twenty letters"), "content"),
        (
            "{% if m.role == 'assistant' %}<|eos|>{{ m.content }}{% break %}{% endif %}",
            assistant("after the end"),
            "content",
        ),
        ("{{ m.content if m.role != 'assistant' else 'end' }}", assistant("e"), "content"),
        (
            "{{ m.content if not m.tool_calls }}" + _CALLS,
            assistant("add", tool_calls=tool_calls_for("Oslo")),
            "content",
        ),
        (
            "{{ m.content }}" + _CALLS.replace("| tojson", "| tojson(ensure_ascii=true)"),
            assistant("", tool_calls=tool_calls_for("東京")),
            "call of add",
        ),
    ],
)
def test_a_template_that_loses_part_of_a_turn_is_caught(printed, turn, lost):
    chat = format_of(make_tokenizer(CHAT_TEMPLATE.replace("{{ m.content }}", printed)))
    with pytest.raises(ValueError, match=f"leaves out an assistant's {lost}"):
        chat.render_turn([QUESTION, turn])


@pytest.mark.parametrize(
    ("name", "options", "turn", "cause"),
    [
        ("qwen3", {"reasoning_mode": "disabled"}, assistant("3", "Hm."), "switches thinking off"),
        ("smollm2", {}, assistant("<think>It was cut"), "never closes"),
        ("llama3_1", {}, tool_call_turn({"name": "add", "arguments": '{"a": '}), "not a JSON object"),
    ],
)
def test_a_turn_that_would_teach_something_else_is_refused(name, options, turn, cause):
    with pytest.raises(ValueError, match=cause):
        loaded(name, **options).render_turn([QUESTION, turn])


def test_a_model_that_makes_one_call_a_turn_is_taught_each_after_the_result_before_it():
    turns = [QUESTION, tool_call_turn(ADD, ADD) | {"weight": 0}, result("3"), result("4", "call1")]
    paired = loaded("llama3_1").as_turns(turns)
    assert [(turn["role"], turn.get("weight")) for turn in paired[1:]] == [("assistant", 0), ("tool", None)] * 2
    assert loaded("qwen3").as_turns(turns) == turns


@pytest.mark.parametrize(
    ("name", "turn", "partial_reply", "sampled", "thought"),
    [
        ("smollm2", assistant("It is "), "It is ", "3<|im_end|>", None),
        ("llama3_1", assistant("It is "), "It is ", "3<|eot_id|>", None),
        ("smolvlm", assistant("It is"), " It is", " 3<end_of_utterance>", None),
        ("qwen3", assistant("It is"), "<think>\n\n</think>\n\nIt is", " 3", ""),
        ("qwen3", assistant("<think>\nLet me "), "<think>\nLet me ", "see.</think>It is 3", "Let me see."),
        ("qwen3", assistant("", "Let me"), "<think>\nLet me", " see.</think>It is 3", "Let me see."),
        ("qwen3", assistant("It", "Hm."), "<think>\nHm.\n</think>\n\nIt", " is 3", "Hm."),
        ("smollm2", assistant("<think>"), "<think>", "Hm.</think>It is 3", "Hm."),
        ("deepseekv3", assistant("<think>\nLet me"), "Let me", " see.</think>It is 3", "Let me see."),
        ("gptoss", assistant("It is"), "<|channel|>final<|message|>It is", " 3<|return|>", None),
        ("qwen3", assistant(""), "", "It is 3", None),
    ],
)
def test_a_last_message_of_the_assistants_is_continued(name, turn, partial_reply, sampled, thought):
    chat = loaded(name)
    prompt, tokens = chat.render_prefill([QUESTION, turn])
    assert (prompt, chat.decode(tokens)) == (chat.render([QUESTION]), partial_reply)
    whole = chat.parse(prompt, [*tokens, *chat.encode(sampled)])
    assert (whole["content"], whole.get("reasoning_content")) == ("It is 3", thought)
