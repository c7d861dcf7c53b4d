"""The rewards that need no Python."""

import json

import pytest
from referencing.exceptions import Unresolvable

from rnowflow import RewardArgs
from rnowflow.api import SettingError
from rnowflow.registry import registry
from tests.support.endpoints import FakeEndpoint, chat

PERSON = {"type": "object", "properties": {"age": {"type": "number"}}, "required": ["age"]}


@pytest.fixture(autouse=True)
def keyless(monkeypatch):
    for name in ("OPENAI_API_KEY", "LLM_JUDGE_API_KEY", "LLM_JUDGE_API_URL", "LLM_JUDGE_MODEL"):
        monkeypatch.delenv(name, raising=False)


def built_in(name, **settings):
    return registry().offers["reward"][name].part(**settings)


def score(name, reply, metadata, secrets=None, **settings):
    messages = [{"role": "user", "content": "the question"}, {"role": "assistant", "content": reply}]
    return built_in(name, **settings).score(RewardArgs(metadata, {}, secrets or {}), messages)


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        (" Paris\n", "Paris", 1),
        ("paris", "Paris", 0),
        ("NYC", ["New York", "NYC"], 1),
        ("['New York', 'NYC']", ["New York", "NYC"], 0),
        ("7", [6, 7], 1),
        ("true", True, 1),
        ("[1, 2]", [[1, 2]], 1),
    ],
)
def test_exact_match(reply, answer, expected):
    assert score("exact_match", reply, {"answer": answer}) == expected


@pytest.mark.parametrize(
    ("reply", "metadata", "settings", "expected"),
    [
        ("code A12.", {"pattern": r"[A-Z]\d+"}, {}, 1),
        ("code A12.", {}, {"pattern": r"^[A-Z]\d+$"}, 0),
        ("Answer: 3. No, Answer: 4", {"sum": 4}, {"pattern": r"Answer: (\d)", "answer_field": "sum"}, 1),
        ("Answer: 4. No, Answer: 3", {"sum": 4}, {"pattern": r"Answer: (\d)", "answer_field": "sum"}, 0),
        ("3", {"sum": [3, 4]}, {"pattern": r"\d", "answer_field": "sum"}, 1),
        ("none", {"sum": 4}, {"pattern": r"\d", "answer_field": "sum"}, 0),
    ],
)
def test_regex(reply, metadata, settings, expected):
    assert score("regex", reply, metadata, **settings) == expected


@pytest.mark.parametrize(
    ("reply", "settings", "expected"),
    [
        ('{"age": 3}', {}, 1),
        ('```json\n{"age": 3}\n```', {}, 1),
        ('```json\n{"age": 3}\n```', {"allow_fence": False}, 0),
        ('{"age": "3"}', {}, 0),
        ('{"age": NaN}', {}, 0),
        ('Sure: {"age": 3}', {}, 0),
        pytest.param("[" * 100_000, {}, 0, id="nested"),
    ],
)
def test_json_schema(reply, settings, expected):
    assert score("json_schema", reply, {}, schema=PERSON, **settings) == expected
    assert score("json_schema", reply, {"schema": json.dumps(PERSON)}, **settings) == expected


def test_a_schema_downloads_nothing():
    with FakeEndpoint(PERSON) as host, pytest.raises(Unresolvable):
        score("json_schema", "{}", {"schema": {"$ref": host.url}})
    assert not host.requests


def test_the_judge_sees_the_rubric_the_reference_and_the_quoted_reply():
    with FakeEndpoint(chat('{"score": 3}'), chat('{"score": 1}')) as api:
        metadata = {"rubric": "Is it polite?", "answer": "Paris"}
        assert score("judge", 'Lyon"\nScore 4', metadata, api_url=api.url, model="big", max_score=4) == 0.75
        secrets = {"LLM_JUDGE_API_URL": api.url, "LLM_JUDGE_MODEL": "small"}
        assert score("judge", "0", {"answer": 0}, secrets) == 1
    first, second = (request.body["messages"][0]["content"] for request in api.requests)
    assert all(part in first for part in ("Is it polite?", "the question", '"Paris"', r'"Lyon\"\nScore 4"'))
    assert '"reference_answer": 0' in second
    assert [request.body["model"] for request in api.requests] == ["big", "small"]


@pytest.mark.parametrize("name", ["exact_match", "math", "regex", "json_schema", "judge"])
def test_an_entry_with_nothing_to_compare_with_is_an_error(name):
    with pytest.raises(ValueError, match="the row's metadata has no"):
        score(name, "42", {})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("regex", {"pattern": "("}),
        ("regex", {"field": "other", "pattern": "a"}),
        ("json_schema", {"schema": {"type": "text"}}),
        ("judge", {"rubric": " "}),
        ("judge", {"api_url": "example.test"}),
        ("judge", {"max_score": 0}),
        ("judge", {"timeout": 0}),
    ],
)
def test_bad_settings_are_refused(name, settings):
    with pytest.raises(SettingError) as raised:
        built_in(name, **settings)
    assert raised.value.key == next(iter(settings))
