"""`llm_judge`, against scripted endpoints. The choice of OpenAI's own URL is tested without sending anything."""

import ast
import asyncio
import json
import random
import subprocess
import sys
import time
import traceback
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest

from rnowflow.judge import JudgeError, JudgeMisconfigured, JudgeUnavailable, llm_judge, sending
from rnowflow.judge.request import choose_target
from tests.support.endpoints import HANG_UP, Answer, FakeEndpoint, chat, error, response

KEY = "sk-very-secret-key"
JITTERED = sending._jittered
YES = chat('{"score": 1}')


@pytest.fixture(autouse=True)
def no_keys_and_no_backoff(monkeypatch, tmp_path):
    for name in ("OPENAI_API_KEY", "LLM_JUDGE_API_KEY", "LLM_JUDGE_API_URL", "LLM_JUDGE_CONCURRENCY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sending, "_jittered", lambda seconds: 0.002)
    monkeypatch.setattr(sending, "_refused_fields", {})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def test_a_responses_request():
    with FakeEndpoint(response('{"score": 1}')) as api:
        secrets = {"LLM_JUDGE_API_KEY": KEY, "LLM_JUDGE_API_URL": f"{api.url}/responses"}
        assert llm_judge("good?", secrets=secrets, reasoning={"effort": "low"}, text={"verbosity": "low"}) == 1
    (sent,) = api.requests
    output = sent.body["text"].pop("format")
    assert (sent.path, sent.headers["Authorization"]) == ("/v1/responses", f"Bearer {KEY}")
    assert sent.body == {
        "model": "gpt-5-nano",
        "input": "good?",
        "max_output_tokens": 1024,
        "reasoning": {"effort": "low"},
        "text": {"verbosity": "low"},
    }
    assert (output["type"], output["strict"]) == ("json_schema", True)
    assert output["schema"]["properties"] == {"score": {"type": "integer", "enum": [0, 1]}}


def test_a_chat_request_with_a_schema_of_its_own():
    schema = {"type": "object", "properties": {"why": {"type": "string"}, "grade": {"type": "number"}}}
    with FakeEndpoint(chat('<think>hm</think>\n```json\n{"grade": 7.5}\n```')) as api:
        assert llm_judge("good?", api_url=api.url, model="qwen", schema=schema, score_key="grade") == 7.5
        with pytest.raises(JudgeMisconfigured, match="no property 'score'"):
            llm_judge("good?", api_url=api.url, schema=schema)
    (sent,) = api.requests
    assert (sent.path, sent.headers["Authorization"]) == ("/v1/chat/completions", None)
    assert sent.body == {
        "model": "qwen",
        "messages": [{"role": "user", "content": "good?"}],
        "temperature": 0,
        "max_tokens": 1024,
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "verdict", "schema": schema, "strict": False},
        },
    }


@pytest.mark.parametrize(
    ("given", "url", "is_chat", "key"),
    [
        (None, "https://api.openai.com/v1/responses", False, "openai"),
        ("https://api.openai.com/v1/", "https://api.openai.com/v1/responses", False, "openai"),
        ("https://api.openai.com/v1/chat/completions", None, True, "openai"),
        ("http://host.test:8000", "http://host.test:8000/v1/chat/completions", True, "judge"),
        ("http://host.test/api/v1?v=2", "http://host.test/api/v1/chat/completions?v=2", True, "judge"),
        ("http://host.test/my-judge", None, False, "judge"),
    ],
)
def test_the_choice_of_url_and_key(given, url, is_chat, key):
    target = choose_target(given, None, {"OPENAI_API_KEY": "openai", "LLM_JUDGE_API_KEY": "judge"})
    assert (target.url, target.chat, target.key) == (url or given, is_chat, key)


@pytest.mark.parametrize(
    ("url", "key", "settings", "cause"),
    [
        (None, None, {}, "put OPENAI_API_KEY or LLM_JUDGE_API_URL in .env"),
        (None, None, {"OPENAI_API_KEY": " "}, "has no endpoint"),
        ("host.test/v1", None, {}, "write http"),
        (f"http://me:{KEY}@host.test", None, {}, "no user name or password"),
        ("http://host.test", f"{KEY}\nmore", {}, "paste it again"),
        ("http://host.test", None, {"LLM_JUDGE_CONCURRENCY": "0"}, "at least 1"),
    ],
)
def test_bad_settings_give_no_target(url, key, settings, cause):
    with pytest.raises(JudgeMisconfigured) as raised:
        choose_target(url, key, settings)
    assert cause in (message := f"{raised.value}; {raised.value.fix}")
    assert KEY not in message


OWN_HOST = {"LLM_JUDGE_API_URL": "https://host.test/v1", "LLM_JUDGE_API_KEY": "judge"}


@pytest.mark.parametrize(
    ("url", "settings", "key"),
    [
        ("https://host.test", {"OPENAI_API_KEY": "openai"}, ""),
        (None, {"OPENAI_API_KEY": "openai", "LLM_JUDGE_API_URL": "https://host.test"}, ""),
        ("http://api.openai.com/v1", {"OPENAI_API_KEY": "openai"}, ""),
        ("https://api.openai.com:8443/v1", {"OPENAI_API_KEY": "openai"}, ""),
        ("https://api.openai.com.host.test/v1", {"OPENAI_API_KEY": "openai"}, ""),
        ("https://eu.api.openai.com/v1", {"OPENAI_API_KEY": "openai"}, "openai"),
        (None, {"LLM_JUDGE_API_KEY": "judge"}, "judge"),
        ("https://HOST.test:443/other", OWN_HOST, "judge"),
        ("http://host.test/v1", OWN_HOST, ""),
        ("https://other.test/v1", OWN_HOST, ""),
        ("https://api.openai.com/v1", OWN_HOST, ""),
    ],
)
def test_a_key_goes_only_to_its_own_host(url, settings, key):
    assert choose_target(url, None, settings).key == key


def test_a_judge_that_rejects_temperature_and_max_tokens_is_asked_without_them_from_then_on():
    def o4_mini(request):
        if "max_tokens" in request.body:
            return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if "temperature" in request.body:
            return error(400, "Unsupported value: 'temperature' does not support 0 with this model.")
        return YES if "messages" in request.body else response('{"score": 1}')

    with FakeEndpoint(o4_mini) as api:
        for url in (api.url, api.url, f"{api.url}/responses"):
            assert llm_judge("?", api_url=url, model="o4-mini") == 1
    assert len(api.requests) == 3 + 1 + 2
    assert api.requests[3].body["max_completion_tokens"] == 1024


def test_the_result_is_a_number_and_an_awaitable_inside_and_outside_a_loop():
    with FakeEndpoint(YES) as api:

        def ask():
            return llm_judge("?", api_url=api.url)

        async def in_a_loop():
            numbers = [0.5 * ask() + ask(), ask() > 0, ask() == ask(), float(ask()), f"{ask():.0f}"]
            return [await ask(), await asyncio.create_task(ask()), *numbers], ask()

        assert json.dumps([ask(), 1 - ask()]) == "[1.0, 0.0]"
        assert type(asyncio.run(ask())) is float
        results, returned = asyncio.run(in_a_loop())
        assert results == [1, 1, 1.5, True, True, 1, "1"]
        assert asyncio.run(returned) == 1


def test_gathered_calls_overlap_up_to_the_limit_and_keep_their_order():
    def parity(request):
        return Answer(chat(json.dumps({"score": int(request.body["messages"][0]["content"]) % 2})), delay=0.1)

    async def gathered():
        secrets = {"LLM_JUDGE_CONCURRENCY": "3"}
        return await asyncio.gather(*(llm_judge(str(n), api_url=api.url, secrets=secrets) for n in range(6)))

    with FakeEndpoint(parity) as api:
        assert asyncio.run(gathered()) == [0, 1, 0, 1, 0, 1]
    assert api.most_at_once == 3


def test_the_limit_holds_across_processes_that_have_only_the_standard_library(monkeypatch):
    package = Path(sending.__file__).parent
    for file in package.glob("*.py"):
        ast.parse(file.read_text(), feature_version=(3, 9))
    script = f"""
import os, sys
sys.path.append({str(package.parent.parent)!r})
from rnowflow import llm_judge
assert not {{"asyncio", "ssl", "http"}} & set(sys.modules)
import rnowflow.judge.sending
os.fork(), os.fork()
print(llm_judge("?", api_url=sys.argv[1]), flush=True)
"""
    monkeypatch.setenv("LLM_JUDGE_CONCURRENCY", "2")
    with FakeEndpoint(Answer(YES, delay=0.2)) as api:
        done = subprocess.run([sys.executable, "-I", "-S", "-c", script, api.url], capture_output=True, text=True)
    assert done.stdout.split() == ["1.0"] * 4, done.stderr
    assert api.most_at_once == 2


def test_outages_are_retried_and_retry_after_is_honoured(monkeypatch):
    waits = []
    monkeypatch.setattr(sending, "_jittered", JITTERED)
    monkeypatch.setattr(sending, "time", SimpleNamespace(**vars(time) | {"sleep": waits.append}))
    state, date = random.getstate(), formatdate(time.time() + 100, usegmt=True)
    with FakeEndpoint(HANG_UP, error(500), error(429, retry_after=30), error(503, retry_after=date), YES) as api:
        assert llm_judge("?", api_url=api.url, api_key=KEY) == 1
    assert waits[0] <= 0.5 <= waits[1] <= 1
    assert 30 < waits[2] <= 32
    assert 98 < waits[3] <= 104
    assert random.getstate() == state


REFUSAL = response("", output=[{"type": "message", "content": [{"type": "refusal", "refusal": "no"}]}])
FAULTS = {
    JudgeError: [
        (chat("Looks right to me: 1"), "no number under 'score'"),
        (chat('{"score": null}'), "no number"),
        (chat('{"grade": 1}'), "no number"),
        (chat(None), "no number"),
        (chat('{"score": 7}'), "schema doesn't allow"),
        (chat('{"score": NaN}'), "schema doesn't allow"),
        (chat(refusal="I won't"), "refused: I won't"),
        (chat('{"score": 1}', finish="length"), "raise max_tokens"),
        (chat("", finish="content_filter"), "did not finish"),
        (response("", status="incomplete", incomplete_details={"reason": "max_output_tokens"}), "max_tokens"),
        (REFUSAL, "refused"),
        (error(400, "This model's maximum context length is 8192 tokens, and max_tokens is not allowed"), "400"),
        (error(400, "The prompt triggered the content management policy", code="content_filter"), "400"),
        (error(400, "The input could not be processed"), "400"),
        (error(403, "Your input was flagged by moderation"), "403"),
        (error(413), "413"),
        (error(429, "Request too large for gpt-4o on tokens per min"), "429"),
        (error(500, "the request exceeds the available context size"), "500"),
    ],
    JudgeMisconfigured: [
        (error(401, f"Incorrect key {KEY}"), "answered 401.*Incorrect key <key>"),
        (error(400, "API key not valid"), "400"),
        (error(404, "The model `gtp` does not exist"), "404"),
        (error(400, "gtp is not a valid model ID"), "400"),
        (error(400, "Invalid schema for response_format 'verdict'"), "400"),
        (error(429, code="insufficient_quota"), "insufficient_quota"),
    ],
    JudgeUnavailable: [
        (response("", status="failed"), "did not finish: failed"),
        ("<html>", "sent no Chat Completions answer"),
        (error(429, retry_after=3600), "before the time-out; last, it answered 429"),
        (error(503), "answered 503"),
        (HANG_UP, "gave no answer"),
    ],
}


@pytest.mark.parametrize(("kind", "answer", "cause"), [(kind, *case) for kind in FAULTS for case in FAULTS[kind]])
def test_no_verdict_is_an_error_that_says_whose_fault_it_is_without_the_key(kind, answer, cause):
    with FakeEndpoint(answer) as api, pytest.raises(JudgeError, match=cause) as raised:
        llm_judge("?", api_url=api.url + "/responses" * ("'output'" in str(answer)), api_key=KEY)
    assert type(raised.value) is kind
    assert len(api.requests) == (3 if kind is JudgeUnavailable and "429" not in cause else 1)
    assert KEY not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("script", "status", "outcome"),
    [
        ([chat(refusal="no")], 1, {"total": 0, "failure": "reward judge: JudgeError"}),
        # The judge is silent for longer than the reward's limit.
        pytest.param([Answer(YES, delay=30), YES], 0, {"errors": []}, marks=pytest.mark.slow),
        ([error(401, "no key")], 2, None),
    ],
)
def test_a_refusal_fails_the_episode_an_outage_is_waited_out_and_a_wrong_key_stops(
    script, status, outcome, play, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with FakeEndpoint(*script) as judge:
        settings = ["reward=judge", f"reward.api_url={judge.url}", "reward.rubric=ok", "rollout.reward_timeout=2"]
        played = play("", overrides=settings, status=status)
    assert {request.headers["Authorization"] for request in judge.requests} == {None}
    assert outcome.items() <= played[0].items() if outcome else "LLM_JUDGE_API_KEY" in play.stderr


def test_a_silent_judge_times_out():
    with FakeEndpoint(Answer(YES, delay=30)) as api, pytest.raises(JudgeError, match="before the time-out"):
        llm_judge("?", api_url=api.url, timeout=0.1)


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_not_followed(status):
    with (
        FakeEndpoint(YES) as elsewhere,
        FakeEndpoint(Answer(status=status, headers={"Location": elsewhere.url})) as api,
        pytest.raises(JudgeError, match="redirects are not followed"),
    ):
        llm_judge("?", api_url=api.url, api_key=KEY)
    assert not elsewhere.requests
