"""Episodes of several turns: their limits, their endings and their tokens."""

import json
import time
from dataclasses import replace

import pytest

from rnowflow.api import Unavailable
from rnowflow.rollouts.scorer import with_thinking, without_reasoning
from rnowflow_plugins.engines.openai.messages import from_wire
from rnowflow_plugins.engines.torch.sampler import TorchSampler
from rnowflow_plugins.models.chat import TemplateFormat
from tests.support.agents import ONE_WORKER, results, scripted, write_agent
from tests.support.endpoints import Answer, FakeEndpoint, chat, error
from tests.support.projects import metrics, rollouts, row, write_project
from tests.support.tiny import CHAT_TEMPLATE, make_model, make_tokenizer

ECHO = """
    @tool
    def echo(text: str, times: int = 1, seconds: float = 0):
        time.sleep(seconds)
        return text * times
"""
CALL = ("echo", {"text": "hi"})


def roles(episode):
    return "".join(message["role"][0] for message in episode["messages"])


@pytest.mark.parametrize(
    ("turns", "overrides", "expected", "ended"),
    [
        ([CALL, [CALL, CALL], "done"], [], "uatatta", "stop"),
        ([CALL] * 9, ["rollout.max_turns=2"], "uatat", "max_turns"),
        (["a", CALL, "b"], ["rollout.max_turns=4", "rollout.termination_policy=max_turns"], "uauataua", "stop"),
        ([("echo", {"text": "x", "times": 10**6})], ["rollout.max_context_window=256"], "uat", "context"),
        (["a"], ["rollout.max_context_window=2", "rollout.termination_policy=max_turns"], "ua", "context"),
    ],
)
def test_how_an_episode_ends(turns, overrides, expected, ended, play):
    (episode,) = play(ECHO, *turns, overrides=overrides)
    assert (roles(episode), episode["ended"], episode["errors"]) == (expected, ended, [])


def test_an_endpoint_whose_own_window_fills_ends_the_episode_as_truncated(play):
    (episode,) = play(ECHO, model=[chat(calls=[CALL]), error(400, "This model's maximum context length is 9.")])
    assert (roles(episode), episode["ended"], episode["errors"]) == ("uat", "context", [])


def test_a_long_result_is_cut_without_marking_the_episode(play):
    (episode,) = play(ECHO, ("echo", {"text": "x", "times": 9999}), overrides=["rollout.max_tool_response=50"])
    assert (results(episode), episode["ended"]) == (["x" * 4 * 42 + "\n[cut]"], "stop")


@pytest.mark.slow
def test_a_slow_tool_holds_up_no_other_episode(play, tmp_path):
    tools = """
        @tool
        def wait(args: ToolArgs):
            while args.metadata["slow"] and len(os.listdir("done")) < 6: time.sleep(0.01)
    """
    rewards = "@reward\ndef letters(args, messages): return os.mkdir(f'done/{args.metadata[\"n\"]}') or 1"
    (tmp_path / "agent/done").mkdir(parents=True)
    rows = [row(metadata={"slow": n < 6, "n": n}) for n in range(12)]
    episodes = play(
        tools, ("wait", {}), ("wait", {}), rewards=rewards, rows=rows, overrides=["rollout.tool_timeout=30"]
    )
    assert {call["outcome"] for episode in episodes for call in episode["calls"]} == {"ok"}


def test_the_episodes_time_limit_ends_a_call(play):
    started, slow = time.monotonic(), ("echo", {"text": "", "seconds": 50})
    (episode,) = play(ECHO, CALL, slow, overrides=["rollout.rollout_timeout=0.5"], status=1)
    assert (episode["ended"], episode["total"], roles(episode)) == ("timeout", 0, "uata")
    assert (episode["failure"], episode["passed"]) == ("rollout_timeout", False)
    assert time.monotonic() - started < 30


@pytest.mark.parametrize("included", [False, True])
def test_rewards_see_every_turn_and_its_thinking_only_if_asked(included, play):
    rewards = """
        @reward
        def letters(args, messages):
            assert messages[1]["tool_calls"][0]["id"] == messages[2]["tool_call_id"]
            assert get_response(messages) == "4"
            return str(messages).count("pondering")
    """
    model = [chat(calls=[CALL], reasoning_content="pondering"), chat("4", reasoning_content="pondering")]
    (episode,) = play(ECHO, model=model, rewards=rewards, overrides=[f"rollout.include_thinking={included}"])
    assert episode["total"] == 2 * included


@pytest.mark.parametrize(
    ("reply", "seen"),
    [
        (chat("<think>\nhm\n</think>\n4"), "<think>\nhm\n</think>\n4"),
        (chat("<think>\nhm, so", finish="length"), "<think>\nhm, so"),
        (chat("hm\n</think>\n\n4"), "<think>hm\n</think>\n\n4"),
        (chat(reasoning_content="\nhm, so", finish="length"), "<think>\nhm, so"),
    ],
)
def test_an_endpoints_thinking_is_kept_as_it_was_written(reply, seen):
    parsed = from_wire(reply)
    shown = with_thinking([without_reasoning(parsed.message)], {0: parsed.thinking})
    assert shown == [{"role": "assistant", "content": seen}]


def test_a_trl_reward_sees_the_thinking_that_other_rewards_do_not(play):
    rewards = """
        from rnowflow import trl_reward

        @reward
        def letters(args, messages):
            return str(messages).count("pondering")

        @reward(weight=2)
        @trl_reward
        def thinks(completions, **columns):
            return [float(completions[0][0]["content"] == "<think>pondering</think>4")]
    """
    rows = [row(rewards=["letters", "thinks"])]
    (episode,) = play("", model=[chat("<think>pondering</think>4")], rewards=rewards, rows=rows)
    assert episode["rewards"] == {"letters": 0, "thinks": 1}


def test_an_endpoint_continues_a_row_that_ends_with_the_assistant_or_is_refused(play, rnowflow):
    rows = [row() | {"messages": [*row()["messages"], {"role": "assistant", "content": "ab"}]}]
    (episode,) = play("", model=[chat("cd")], rows=rows)
    assert (roles(episode), episode["messages"][1]["content"], episode["total"]) == ("ua", "abcd", 4 / 6)
    assert play.requests[0].body["continue_final_message"] is True
    with FakeEndpoint(error(400, "Unrecognized request argument supplied: continue_final_message")) as api:
        assert "can't continue" in rnowflow("test", "-d", "agent", "--api-url", api.url, status=2).err


def test_an_outage_is_never_a_reward_of_zero(play):
    overrides = "rollout.request_timeout=0.2", "rollout.outage_timeout=0"
    (episode,) = play(ECHO, model=[error(503, retry_after=0)], overrides=overrides, status=1)
    assert (episode["ended"], episode["total"], episode["rewards"]) == ("unavailable", None, {})


@pytest.mark.parametrize("delays", [[30], [0.3, 0.3]])
def test_an_endpoints_time_counts_against_the_episode(play, delays):
    *first, last = delays
    model = [
        *(Answer(chat(calls=[("nothing", {})]), delay=delay) for delay in first),
        Answer(chat("ab"), delay=last),
    ]
    (episode,) = play(ECHO, model=model, overrides=["rollout.rollout_timeout=0.5"], status=1)
    assert (episode["ended"], episode["failure"], episode["passed"]) == ("timeout", "rollout_timeout", False)


def test_test_shows_the_turns_and_saves_them(rnowflow, tmp_path):
    write_agent(tmp_path, ECHO, rows=[row(f"row {n}", metadata={"n": n}) for n in range(5)])
    with FakeEndpoint(scripted(CALL)) as api:
        remote = "--model", "any/name:1", "--api-url", api.url, *ONE_WORKER
        shown = rnowflow("test", "-e", "0,3", "-e", 4, "-n", 2, *remote).out
        saved = [json.loads(file.read_text()) for file in sorted((tmp_path / "rollouts").iterdir())]
        assert len(rnowflow("test", "-n", 7, "--json", *remote).json) == 7
        assert "numbered from 0 to 4" in rnowflow("test", "-e", 5, *remote, status=2).err
        assert rnowflow("eval", "--json", "--pass-threshold", 0.5, *remote).json["pass@1"] == 1
        assert "no token ids" in rnowflow("run", "rollout=openai", f"rollout.api_url={api.url}", status=2).err
    assert api.requests[0].body["model"] == "any/name:1"
    assert 'call      echo {"text": "hi"}\n  tool      hi\n  assistant done\n  rewards   letters 0.666667' in shown
    assert [record["metadata"]["n"] for record in saved] == [0, 0, 3, 3, 4, 4]
    assert (saved[0]["completed"], len(saved[0]["conversation"]), list(saved[0]["rewards"])) == (
        True,
        4,
        ["letters"],
    )


@pytest.fixture
def calling(monkeypatch):
    """A random model writes no JSON, so whatever it samples is parsed as a call with these arguments."""

    def every_reply_calls(**arguments):
        parse = TemplateFormat.parse

        def as_call(chat, prompt, sampled, tools=()):
            message = parse(chat, prompt, sampled)
            function = {"name": "echo", "arguments": json.dumps({"text": message["content"]} | arguments)}
            return message | {"tool_calls": [{"type": "function", "function": function}]}

        monkeypatch.setattr(TemplateFormat, "parse", as_call)

    return every_reply_calls


@pytest.fixture
def requests(monkeypatch):
    """Record every request to the sampler, with its completion."""
    seen, generate = [], TorchSampler.generate

    async def recording(sampler, request):
        completion = await generate(sampler, request)
        seen.append((request.prompt, completion.tokens))
        return completion

    monkeypatch.setattr(TorchSampler, "generate", recording)
    return seen


def turns_trained(run):
    """Yield each run of sampled tokens that the learner was given, with the context before it."""
    for episode in rollouts(run):
        for segment in episode["segments"]:
            tokens, sampled = segment["tokens"], set(segment["sampled"])
            for start in (index for index in sampled if index - 1 not in sampled):
                end = next(index for index in range(start, len(tokens) + 1) if index not in sampled)
                yield tuple(tokens[:start]), tokens[start:end]


def test_the_learner_trains_exactly_what_the_sampler_saw_and_drew(
    calling, requests, rnowflow, tmp_path, tiny_model
):
    calling(text="<|end|><|start|>", times=2)
    project = write_agent(tmp_path / "project", ECHO, tiny_model, rows=[row("a"), row("b")])
    rnowflow("run", "-d", project, "run.dir=run", "rollout.max_turns=3", "rollout.temperature=0.5", *ONE_WORKER)
    (step,), episodes = metrics(tmp_path / "run"), rollouts(tmp_path / "run")

    assert sorted(turns_trained(tmp_path / "run")) == sorted(requests)
    assert {len(episode["segments"]) for episode in episodes} == {1}
    assert step["logprob/max_gap"] < 1e-4
    assert (step["turns/mean"], step["tools/calls"], step["tools/failed"]) == (3, 24, 0)
    assert step["tokens/trained"] == step["tokens/sampled"] == sum(len(sampled) for _, sampled in requests)
    (segment,) = episodes[0]["segments"]
    prompt_tokens = [token for index, token in enumerate(segment["tokens"]) if index not in segment["sampled"]]
    assert prompt_tokens.count(make_tokenizer().convert_tokens_to_ids("<|start|>")) == 7  # one for each message


def test_a_row_that_ends_with_the_assistant_is_continued(requests, rnowflow, tmp_path, tiny_model):
    rows = [row() | {"messages": [*row()["messages"], {"role": "assistant", "content": "It is"}]}]
    project = write_project(tmp_path / "project", tiny_model, rows=rows)
    rnowflow("run", "-d", project, "run.dir=run", *ONE_WORKER)
    assert {make_tokenizer().decode(prompt).rpartition("<|start|>")[2] for prompt, _ in requests} == {
        "assistant\nIt is"
    }
    assert sorted(turns_trained(tmp_path / "run")) == sorted(requests)
    for episode in rollouts(tmp_path / "run"):
        assert (roles(episode), episode["prompt_messages"]) == ("ua", 1)
        assert episode["messages"][1]["content"].startswith("It is")


def test_a_reply_that_runs_out_of_time_is_trained_on_as_a_failure(rnowflow, tmp_path, tiny_model, monkeypatch):
    generate = TorchSampler.generate

    async def slow(sampler, request):
        completion = await generate(sampler, request)
        if request.seed % 3 == 2:
            return completion
        kept = request.seed % 3
        return replace(
            completion, ended="timeout", tokens=completion.tokens[:kept], logprobs=completion.logprobs[:kept]
        )

    monkeypatch.setattr(TorchSampler, "generate", slow)
    project = write_project(tmp_path / "project", tiny_model, rows=[row()])
    rnowflow("run", "-d", project, "run.dir=run", "data.group_size=12", "algo=ppo", *ONE_WORKER)
    late = [episode for episode in rollouts(tmp_path / "run") if episode["ended"] == "timeout"]
    assert {(episode["total"], bool(episode["segments"]), "advantages" in episode) for episode in late} == {
        (0, True, True),
        (0, False, False),
    }


def test_a_format_that_rewrites_history_splits_the_episode(requests, rnowflow, tmp_path):
    forgetful = "{{ m.content if m.role != 'assistant' or loop.last else '...' }}"
    make_model().save_pretrained(tmp_path / "model")
    make_tokenizer(CHAT_TEMPLATE.replace("{{ m.content }}", forgetful)).save_pretrained(tmp_path / "model")
    project = write_agent(tmp_path / "project", "", tmp_path / "model", rows=[row()])
    every_turn = "rollout.max_turns=3", "rollout.termination_policy=max_turns"
    rnowflow("run", "-d", project, "run.dir=run", *every_turn, *ONE_WORKER)
    assert {len(episode["segments"]) for episode in rollouts(tmp_path / "run")} == {3}
    assert sorted(turns_trained(tmp_path / "run")) == sorted(requests)
    assert metrics(tmp_path / "run")[0]["logprob/max_gap"] < 1e-4


def test_no_request_exceeds_the_context_whatever_a_tool_returns(calling, requests, rnowflow, tmp_path, tiny_model):
    calling(text="x", times=2**20)
    project = write_agent(tmp_path / "project", ECHO, tiny_model, rows=[row()])
    rnowflow("run", "-d", project, "run.dir=run", "rollout.max_context_window=700", *ONE_WORKER)
    assert max(len(prompt) + len(sampled) for prompt, sampled in requests) <= 700
    assert metrics(tmp_path / "run")[0]["ended/context"] == metrics(tmp_path / "run")[0]["episodes/truncated"] == 4
    assert len(results(rollouts(tmp_path / "run")[0])[0]) <= 700


@pytest.mark.slow
def test_an_episode_whose_engine_fails_is_redone_and_then_left_out(rnowflow, project, tmp_path, monkeypatch):
    rnowflow("run", "-d", project, "run.dir=unbroken", "trainer.max_steps=1", *ONE_WORKER)
    generate, outages = TorchSampler.generate, {}

    async def failing(sampler, request):
        outages.setdefault(request.seed, [3, 2, 1, 0, 0, 0, 0, 0][len(outages) % 8])
        outages[request.seed] -= 1
        if outages[request.seed] >= 0:
            raise Unavailable("the engine is down")
        return await generate(sampler, request)

    monkeypatch.setattr(TorchSampler, "generate", failing)
    overrides = "run.dir=run", "trainer.max_steps=1", "rollout.outage_timeout=0", *ONE_WORKER
    assert "the engine is down" in rnowflow("run", "-d", project, *overrides).err
    (step,), (lost, *rest) = metrics(tmp_path / "run"), rollouts(tmp_path / "run")
    assert (step["episodes/errors"], step["ended/unavailable"], step["episodes/retries"]) == (1, 1, 5)
    assert lost["total"] is None
    assert [record["messages"] for record in rest] == [
        record["messages"] for record in rollouts(tmp_path / "unbroken")[1:]
    ]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        pytest.param("{'error': 'no route'}", "no route", marks=pytest.mark.slow),
        pytest.param(
            "{'__vlm_image__': {'data': 'AAAA', 'format': 'png'}}", "image can't be shown", marks=pytest.mark.slow
        ),
    ],
)
def test_a_run_whose_tool_calls_all_fail_stops_before_it_trains(
    result, message, calling, rnowflow, tmp_path, tiny_model
):
    calling()
    project = write_agent(tmp_path / "project", ECHO.replace("text * times", result), tiny_model, rows=[row()])
    overrides = "run.dir=run", "rollout.max_turns=2", *ONE_WORKER
    assert message in rnowflow("run", "-d", project, *overrides, status=2).err
    assert metrics(tmp_path / "run") == []
    rnowflow("resume", "run", "rollout.stop_if_tools_fail=false")
    assert metrics(tmp_path / "run")[0]["tools/failed"] == 8
