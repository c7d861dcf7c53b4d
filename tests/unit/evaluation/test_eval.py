"""`eval`, saved evals, `compare`, and evals during training."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.support.endpoints import Answer, FakeEndpoint, chat
from tests.support.projects import CONFIG, jsonl, metrics, row, weights, write_project

ONE_WORKER = "rollout.reward_workers=1"
REWARDS = """\
from rnowflow import get_response, reward

@reward
def right(args, messages): return float(get_response(messages) == args.metadata["answer"])

@reward
def polite(args, messages): return 2.0
"""


def question(n):
    return row(str(n), rewards=["right", "polite"], metadata={"answer": str(n)})


def knowing(below):
    """A model that is right on the questions below a number."""
    return lambda request: chat(asked if int(asked := request.body["messages"][0]["content"]) < below else "no")


@pytest.fixture
def evaluate(rnowflow, tmp_path):
    write_project(tmp_path, rows=[question(n) for n in range(40)], rewards=REWARDS)

    def run(model, *arguments, status=0):
        with FakeEndpoint(model) as api:
            run.requests = api.requests
            return rnowflow("eval", "-m", "hosted", "--api-url", api.url, ONE_WORKER, *arguments, status=status)

    return run


def temperatures(requests):
    return Counter(request.body["temperature"] for request in requests)


def test_each_k_is_sampled_at_its_own_temperature(evaluate):
    result = evaluate(knowing(10), "--pass4", "--pass8", "--json").json
    assert temperatures(evaluate.requests) == {0.2: 40, 0.6: 160, 0.8: 320}
    assert len({request.body["seed"] for request in evaluate.requests}) == 520
    expected = dict.fromkeys(["pass@1", "pass@4", "majority@4", "pass@8", "majority@8", "rewards/right"], 0.25)
    expected |= {"reward/mean": 2.25, "rewards/polite": 2}
    assert {name: result[name] for name in result["intervals"]} == expected
    assert result["intervals"]["pass@8"] == pytest.approx([0.1419, 0.4019], abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-n 2 --pass4 -k 6 -t 0.7", {0.7: 12}),
        ("-n 2 --no-pass1 --pass4-temp 1", {1: 8}),
        ("-n 3 --pass1-temp 0 --num-rollouts 2", {0: 6}),
    ],
)
def test_flags_choose_the_samples(arguments, expected, evaluate):
    evaluate(knowing(10), *arguments.split())
    assert temperatures(evaluate.requests) == expected


def test_more_attempts_than_k_sharpen_the_estimate(evaluate):
    replies = iter(["0", "no", "0", "other", "0", "no"])
    Path("train.jsonl").write_text(jsonl([question(0)]))
    result = evaluate(lambda _: chat(next(replies)), "-k", 2, "-t", 1, "--num-rollouts", 6, "--json").json
    assert (result["pass@1"], result["pass@2"], result["majority@2"]) == pytest.approx((0.5, 0.8, 0.5))


def test_the_rollout_flags_reach_the_episode(evaluate):
    flags = "--max-turns 3 --termination-policy max_turns --reasoning-mode low --max-context-window 900"
    saved = evaluate(knowing(1), "-n", 1, *flags.split(), "--max-tool-response", 7, "--json").json["id"]
    assert [request.body["reasoning_effort"] for request in evaluate.requests] == ["low"] * 3
    config = Path("home/evals", saved, "config.yaml").read_text()
    assert "max_tool_response: 7" in config
    assert "max_context_window: 900" in config
    assert "KEY" in evaluate(knowing(1), "--mcp-url", "http://127.0.0.1:1/?key=${KEY}", status=2).err


@pytest.mark.parametrize("arguments", ["--no-pass1", "--answer-pattern (", "-t nan", "--eval-id none"])
def test_bad_flags_are_refused(arguments, evaluate):
    evaluate(knowing(1), *arguments.split(), status=2)
    assert not evaluate.requests


@pytest.mark.slow
def test_an_eval_stops_at_its_budget(evaluate):
    arguments, replies = ("--max-billing", 5, "-n", 9, "--json"), iter([chat("no")])
    result = evaluate(lambda _: next(replies, Answer(delay=60)), *arguments, "runtime.price_per_hour=3600")
    assert result.json["entries"] == 1
    assert 5 <= result.json["cost"] < 30
    assert "reached after 1 of 9" in result.err
    assert "--max-billing is ignored" in evaluate(knowing(1), "--max-billing", 0, "-n", 1).err


@pytest.mark.slow
def test_a_saved_eval_keeps_its_rows_and_settings_and_pairs_with_its_repeats(evaluate, rnowflow):
    first = evaluate(knowing(10), "-n", 30, "--pass4", "--json").json
    asked = sorted(json.dumps(request.body) for request in evaluate.requests)
    Path("train.jsonl").write_text(jsonl([question(99)]))
    Path("config.yml").write_text("broken")
    ids = [evaluate(knowing(below), "--eval-id", first["id"], "--json").json["id"] for below in (12, 35)]
    assert sorted(json.dumps(request.body) for request in evaluate.requests) == asked
    assert {saved["id"] for saved in rnowflow("evals", "--json").json} == {first["id"], *ids}

    assert "is noise" in rnowflow("compare", first["id"], ids[0]).out
    assert "B is worse than A in pass@1 on 30 entries" in rnowflow("compare", ids[1], first["id"]).out
    gain = rnowflow("compare", first["id"], ids[1], "--json").json["measures"]["pass@4"]
    assert 0 < gain["interval"][0] < gain["difference"] == pytest.approx(gain["b"] - first["pass@4"])

    Path("rewards.py").write_text(REWARDS.replace("2.0", "3.0"))
    assert "have changed since" in evaluate(knowing(1), "--eval-id", first["id"]).err


def test_compare_says_what_it_could_not_pair(evaluate, rnowflow):
    Path("other.jsonl").write_text(jsonl([question(99)]))
    everything, subset, disjoint = (
        evaluate(knowing(9), *arguments, "--json").json["id"]
        for arguments in ([], ["-n", 5, "-t", 1], ["--file", "other.jsonl"])
    )
    output = rnowflow("compare", everything, subset).err
    assert "Only the 5 that both have" in output
    assert "differ in their temperatures" in output
    assert "no entry and measure in common" in rnowflow("compare", everything, disjoint, status=2).err
    assert "rnowflow eval -m" in rnowflow("compare", everything, "smollm2-135m", status=2).err


def test_a_secret_in_a_row_is_not_saved_but_comes_back(evaluate):
    Path(".env").write_text("KEY=sk-12345678")
    Path("train.jsonl").write_text(jsonl([question("sk-12345678 http://a/?sort_key=b")]))
    saved = evaluate(chat("no"), "--json").json["id"]
    assert not any("sk-1234" in file.read_text() for file in Path("home/evals").glob("*/*"))
    evaluate(chat("no"), "--eval-id", saved)
    assert evaluate.requests[0].body["messages"][0]["content"] == "sk-12345678 http://a/?sort_key=b"


def test_saved_evals_run_during_training_and_leave_it_as_it_was(rnowflow, project, tiny_model, tmp_path):
    eval_project = write_project(tmp_path / "exam", tiny_model, rewards=REWARDS, rows=[question(1), question(2)])
    saved = rnowflow("eval", "-d", eval_project, ONE_WORKER, "--json").json
    rnowflow("run", "-d", project, ONE_WORKER, "run.dir=plain")

    wanted = f"evals: [{{eval_id: {saved['id']}, step: 2, name: my exam, pass4: true}}]\n"
    (project / "config.yml").write_text(CONFIG.replace("{model}", str(tiny_model)) + wanted)
    assert "my-exam  pass@1 0  pass@4 0" in rnowflow("run", "-d", project, ONE_WORKER, "run.dir=run").err
    first, _ = (json.loads(file.read_text()) for file in sorted(Path("run/evals/my-exam").iterdir()))
    assert first["samples"] == saved["samples"]
    assert first["temperatures"] == {"pass@1": 0.2, "pass@4": 0.6}
    assert weights(tmp_path / "run") == weights(tmp_path / "plain")


@pytest.mark.slow
def test_supervised_training_samples_for_its_evals_from_the_present_weights(
    rnowflow, project, tiny_model, tmp_path
):
    saved = rnowflow("eval", "-d", project, ONE_WORKER, "-t", 0, "--json").json
    lesson = {"messages": [*row()["messages"], {"role": "assistant", "content": "aaaaaaaa"}]}
    write_project(tmp_path / "lessons", tiny_model, rows=[lesson] * 8)
    rnowflow("run", "-d", "lessons", "algo=sft", "run.dir=run", f"evals=[{{eval_id:{saved['id']},step:4,name:e}}]")
    assert len(metrics(tmp_path / "run")) == 4
    during = json.loads(Path("run/evals/e/step-000004.json").read_text())["samples"]
    assert during == rnowflow("eval", "--eval-id", saved["id"], "-m", "run", "--json").json["samples"]
    assert during != saved["samples"]


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("{eval_id: abc, step: 1}", "config.yml:16: evals: there is no saved eval 'abc'"),
        ("{eval_id: abc, step: 1, pas4: true}", "did you mean 'pass4'"),
        ("{eval_id: abc}", "evals.0.step is missing"),
    ],
)
def test_faults_in_evals_are_placed_and_do_not_stand_in_the_way_of_eval(wanted, message, evaluate, rnowflow):
    Path("config.yml").write_text(f"{CONFIG}evals:\n  - {wanted}\n".replace("{model}", "a/b"))
    assert message in rnowflow("check", status=2).err
    evaluate(knowing(1), "-n", 1)


@pytest.mark.slow
def test_a_runs_own_held_out_results_can_be_compared(rnowflow, project):
    (project / "eval.jsonl").write_text(jsonl(row(f"held out {n}") for n in range(3)))
    rnowflow("run", "-d", project, ONE_WORKER)
    assert rnowflow("compare", "last@0", "last", "--json").json["measures"]["reward/mean"]["entries"] == 3
    again = rnowflow("eval", "-m", "last", "-t", 0, "--json").json["id"]
    assert "score the same" in rnowflow("compare", "last", again).out
    assert "the same result" in rnowflow("compare", "last@3", "last", status=2).err
    assert "it has one for step 0, 3" in rnowflow("compare", "last@1", "last", status=2).err
