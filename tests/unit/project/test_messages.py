"""Messages written for other trainers and APIs mean the same in train.jsonl."""

import json

import pytest

from rnowflow.errors import Problems
from rnowflow.project.dataset import Dataset
from rnowflow.project.entries import EntryRules, is_taught
from tests.support.projects import jsonl

QUESTION = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Hello"}
TEXT = {"type": "text", "text": "Hello"}


@pytest.fixture
def load(tmp_path):
    def load(*messages, **fields):
        (tmp_path / "train.jsonl").write_text(jsonl([{"messages": [QUESTION, *messages], **fields}]))
        problems = Problems()
        data = Dataset(tmp_path / "train.jsonl", EntryRules(None, dataset_type="sft"), problems)
        return str(problems) or data

    return load


@pytest.mark.parametrize(
    "marker", [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"train": False}, {"masked": True}], ids=str
)
def test_a_masked_turn_is_context_only(marker, load):
    (entry,) = load(ANSWER | marker, QUESTION, ANSWER | {"loss": True, "loss_weight": 1})
    assert [is_taught(message) for message in entry.messages] == [False, False, False, True]
    assert "no assistant turn to learn" in load(ANSWER | marker)


@pytest.mark.parametrize(
    "turn",
    [
        {"reasoning": "Greet."},
        {"thinking": "Greet.", "reasoning_content": None},
        {"reasoning": "Greet.", "reasoning_details": [{"type": "reasoning.text", "text": "Greet."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Greet."}]}, TEXT]},
        {"content": [{"type": "reasoning", "value": "Greet."}, {"type": "text", "value": "Hello"}]},
    ],
)
def test_reasoning_is_found_under_any_usual_name(turn, load):
    data = load(ANSWER | turn)
    content = [TEXT] if "content" in turn else "Hello"
    assert data[0].messages[1] == {"role": "assistant", "content": content, "reasoning_content": "Greet."}
    assert data.has_reasoning


@pytest.mark.parametrize(
    ("content", "expected"), [("<think>a</think>b", True), ("a\n</think>b", True), ("<think>\n</think>b", False)]
)
def test_inline_reasoning_is_noted(content, expected, load):
    data = load(ANSWER | {"content": content})
    assert (data.has_reasoning, data.shows_tools) == (expected, False)


@pytest.mark.parametrize("encodings", [1, 2, 3])
def test_call_arguments_are_decoded_to_their_letters(encodings, load):
    arguments = {"city": "東京"}
    for _ in range(encodings):
        arguments = json.dumps(arguments)
    function = {"name": "weather", "arguments": arguments}
    part = {"type": "tool_call", "value": json.dumps(function)}
    for turn in (
        {"content": [part]},
        {"tool_calls": [{"function": function}]},
        {"tool_calls": [function]},
        {"function_call": function},
    ):
        data = load({"role": "assistant", **turn})
        assert data[0].messages[1]["tool_calls"][0]["function"]["arguments"] == '{"city": "東京"}'
        assert data.shows_tools


@pytest.mark.parametrize(
    ("turn", "fields", "cause"),
    [
        ({"loss_weight": 0.5}, {}, "`loss_weight` other than 0 or 1"),
        ({"loss": "false"}, {}, "`loss` other than 0 or 1"),
        ({"content": [TEXT | {"train": False}]}, {}, "masks one of its parts"),
        ({"content": [{"type": "text"}]}, {}, "malformed part"),
        ({}, {"label": False}, "`label` marks the row"),
        ({"content": "<image>"}, {"images": ["cat.png"]}, "images are outside"),
    ],
)
def test_what_would_be_taught_wrongly_is_refused(turn, fields, cause, load):
    refusal = load(ANSWER | turn, **fields)
    assert "train.jsonl:1: " in refusal
    assert cause in refusal
