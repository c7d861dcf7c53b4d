"""`rnowflow generate`."""

import json

import pytest

from tests.support.agents import scripted, write_agent
from tests.support.endpoints import Answer, FakeEndpoint, chat, error
from tests.support.projects import metrics, row, wait_until, write_project

ADD = "@tool\ndef add(a: int, b: int): return a + b"
REWARDS = "@reward\ndef letters(args, messages): return args.metadata['score'] * (get_response(messages) == '3')"
ONE_WORKER_EACH = "rollout.reward_workers=1", "rollout.tool_workers=1"
SOLVING = scripted(("ad", {}), ("add", {"a": 1, "b": 2}), "3")


@pytest.fixture
def agent(tmp_path, tiny_model):
    rows = [row(f"q{index}", metadata={"score": score}) for index, score in enumerate([1, 0.5, 1, 0])]
    return write_agent(tmp_path / "agent", ADD, tiny_model, rewards=REWARDS, rows=rows)


def written(tmp_path):
    return [json.loads(line) for line in (tmp_path / "sft/train.jsonl").read_text().splitlines()]


def command(agent, api):
    teacher = "--model", "big", "--api-url", api.url
    return "generate", "-d", agent, "-o", "sft/train.jsonl", *teacher, "--json", *ONE_WORKER_EACH


def test_what_passes_is_written_as_a_project_that_sft_can_train(agent, rnowflow, tmp_path, tiny_model):
    with FakeEndpoint(SOLVING) as api:
        report = rnowflow(*command(agent, api), "-n", 2).json
        assert (report["kept"], report["duplicates"], report["below_threshold"]) == (2, 2, 4)
        assert len(api.requests) == 24
        assert rnowflow(*command(agent, api), "--pass-threshold", 0.5).json["kept"] == 3
        assert len(api.requests) == 24
    rows = written(tmp_path)
    assert [sft_row["messages"][0]["content"] for sft_row in rows] == ["q0", "q1", "q2"]
    assert [message.get("weight") for message in rows[0]["messages"]] == [None, 0, None, None, None, None]
    assert rows[0]["tools"][0]["function"]["name"] == "add"

    (tmp_path / "sft/config.yml").write_text((agent / "config.yml").read_text())
    rnowflow("-d", "sft", "algo=sft", "data.batch_size=3", "run.dir=run")
    taught = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>3'
    assert metrics(tmp_path / "run")[0]["tokens/trained"] == 3 * (len(taught) + 2)


@pytest.mark.slow
def test_after_kill_9_no_answered_request_is_sent_again(agent, rnowflow, spawn, tmp_path):
    stalling = [True]

    def model(request):
        late = len(request.body["messages"]) == 5 and request.body["messages"][0]["content"] != "q0"
        return Answer(delay=60) if stalling and late else SOLVING(request)

    with FakeEndpoint(model) as api:
        process = spawn(*command(agent, api))
        journal = tmp_path / "sft/train.jsonl.journal"
        wait_until(lambda: len(api.requests) == 12 and b'"scores"' in journal.read_bytes())
        assert "another process" in rnowflow(*command(agent, api), status=2).err
        process.kill()
        process.wait()
        stalling.clear()
        with journal.open("ab") as file:
            file.write(b'cut {"short')
        assert "1 of 4 episodes are in the journal" in rnowflow(*command(agent, api)).err
        assert [len(request.body["messages"]) for request in api.requests[12:]] == [5] * 3
    assert len(written(tmp_path)) == 2


def test_errors_are_tried_again_and_unfinished_episodes_are_not_kept(agent, rnowflow):
    answers = {"q0": error(400, "too long"), "q1": chat("3", finish="length"), "q2": chat("3"), "q3": chat("3")}
    with FakeEndpoint(lambda request: answers[request.body["messages"][0]["content"]]) as api:
        first = rnowflow(*command(agent, api))
        answers["q0"] = chat("3")
        second = rnowflow(*command(agent, api)).json
    assert (first.json["errors"], first.json["unfinished"], first.json["kept"]) == (1, 1, 1)
    assert "train.jsonl:1" in first.err
    assert (second["errors"], second["kept"], len(api.requests)) == (0, 2, 5)


def test_a_failed_episode_is_never_kept_and_a_penalty_vetoes_nothing(rnowflow, tmp_path):
    rewards = """
@reward
def letters(args, messages): return 1
@reward
def parses(args, messages): return int(get_response(messages)) == 7
@reward
def length(args, messages): return -0.03
"""
    names = ["letters", "parses", "length"]
    prefilled = [{"role": "user", "content": "7"}, {"role": "assistant", "content": "0"}]
    rows = [row(text, rewards=names) for text in ("7", "I refuse", "8")] + [row(rewards=names, messages=prefilled)]
    agent = write_agent(tmp_path / "agent", "", rewards=rewards, rows=rows)
    with FakeEndpoint(lambda request: chat(request.body["messages"][0]["content"])) as api:
        result = rnowflow(*command(agent, api))
    assert [result.json[key] for key in ("kept", "failed", "below_threshold", "errors")] == [2, 1, 1, 0]
    assert "ValueError" in result.err
    replies = [sft_row["messages"][-1] for sft_row in written(tmp_path)]
    assert [(reply["content"], reply.get("weight")) for reply in replies] == [("7", None), ("07", None)]


def test_a_local_teacher_needs_no_rewards_and_no_file_is_overwritten(rnowflow, tmp_path, tiny_model):
    write_project(tmp_path, rows=[row(rewards=[])] * 2)
    arguments = "generate", "dataset_type=sft", "rollout.max_tokens=300", "--json"
    assert "no teacher" in rnowflow(*arguments, "-o", "sft/train.jsonl", status=2).err
    assert (
        "not written by this command" in rnowflow(*arguments, "-m", tiny_model, "-o", "train.jsonl", status=2).err
    )
    report = rnowflow(*arguments, f"teacher.path={tiny_model}", "-n", 3, "-o", "sft/train.jsonl").json
    assert report["kept"] == len(written(tmp_path)) == 6 - report["unfinished"] > 0


def test_replies_are_scored_and_kept_as_they_came(rnowflow, tmp_path):
    reply = "GET http://a/?sort_key=b in production with sk-12345678"
    rewards = f"@reward\ndef letters(args, messages): return get_response(messages) == {reply!r}"
    agent = write_agent(
        tmp_path / "agent",
        "",
        rewards=rewards,
        rows=[row()],
        files={".env": "KEY=sk-12345678\nAPP_ENV=production"},
    )
    with FakeEndpoint(chat(reply)) as api:
        rnowflow(*command(agent, api))
    assert (
        written(tmp_path)[0]["messages"][1]["content"]
        == "GET http://a/?sort_key=b in production with <secret:KEY>"
    )


def test_held_out_and_moved_rows_cost_nothing_and_an_output_is_never_lost(agent, rnowflow, tmp_path):
    with FakeEndpoint(chat("3")) as api:
        rnowflow(*command(agent, api), "data.val_split=0.5")
        assert len(api.requests) == 2
        lines = (agent / "train.jsonl").read_text().splitlines(keepends=True)
        (agent / "train.jsonl").write_text("".join(reversed(lines)))
        rnowflow(*command(agent, api))
        assert len(api.requests) == 4

        rnowflow(*command(agent, api), "--pass-threshold", 9, status=1)
        assert len(written(tmp_path)) == 2
        (tmp_path / "sft/train.jsonl").write_text("edited")
        assert "not written by this command" in rnowflow(*command(agent, api), status=2).err
