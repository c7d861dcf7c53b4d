"""The Python API, on projects and on rows and functions."""

import json
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

import rnowflow as api
from rnowflow.workflows.progress import TextDisplay
from rnowflow.workflows.python import child, functions
from tests.support.projects import metrics, row, weights

SMALL = {
    "data": {"batch_size": 2, "group_size": 4},
    "rollout.max_tokens": 6,
    "tracker": "none",
    "model.qlora_rank": 4,
}
ROWS = [{"prompt": f"question {number}", "bonus": number} for number in range(4)]


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    """Spare each call the import of torch. test_python_process.py tests the child process."""

    def run_here(workflow, **_):
        kind, value = child._run(workflow, TextDisplay(lambda line: None))
        if kind == "error":
            raise value
        return value

    monkeypatch.setattr(functions, "run_in_child", run_here)


def scaled_length(scale):
    def length(args, messages):
        return scale * len(api.get_response(messages)) + args.metadata["bonus"]

    return length


def train_on_rows(model, steps=2, **arguments):
    arguments = {"rows": ROWS, "rewards": [scaled_length(0.5)]} | arguments
    overrides = SMALL | {"trainer.max_steps": steps} | arguments.pop("overrides", {})
    return api.train(model=model, overrides=overrides, **arguments)


def test_a_project_trains_and_evaluates_as_the_commands_do(rnowflow, project, tmp_path):
    (project / "eval.jsonl").write_text(json.dumps(row("held out")) + "\n")
    run = api.train(project, algo="dr_grpo", overrides={"trainer.max_steps": 2})
    assert api.load_run("last") == api.load_run(run.id) == run
    printed = rnowflow("-d", project, "algo=dr_grpo", "trainer.max_steps=2", "run.dir=cli", "--json").json

    assert (run.state, run.step, run.project, run.dir) == ("finished", 2, project, project / "runs" / run.id)
    assert run.config["algorithm"]["name"] == "dr_grpo"
    assert run.metrics == metrics(run.dir)
    assert metrics(run.dir, timed=False) == metrics(tmp_path / "cli", timed=False)
    assert weights(run.dir) == weights(tmp_path / "cli")
    assert [len(run.episodes(step)) for step in (1, None)] == [8, 8]
    assert list(run.held_out) == [0, 2]

    assert printed["id"] == api.load_run("cli").id
    assert (printed["state"], printed["step"], printed["stopped_by"]) == ("finished", 2, None)
    assert (printed["dir"], printed["model"]) == (str(tmp_path / "cli"), str(tmp_path / "cli/model"))
    assert printed["metrics"] == metrics(tmp_path / "cli")[-1]
    assert printed["held_out"]["after"]["reward/mean"] == run.held_out[2]["reward/mean"]
    assert rnowflow("resume", "cli", "--json").json == printed

    result = api.evaluate(project, model=run, k=2)
    from_command = rnowflow("eval", "-d", project, "-m", run.dir, "-k", 2, "--json").json
    assert result.keys() == from_command.keys()
    assert result.scores == {name: from_command[name] for name in from_command["intervals"]}
    assert {"pass@1", "pass@2"} <= result.scores.keys()
    assert len(result.episodes()) == result["episodes"]

    as_json = json.loads(json.dumps(asdict(api.compare(run))))
    assert as_json == rnowflow("compare", f"{run.id}@0", run.id, "--json").json
    assert api.compare(result, from_command["id"]).verdict == "noise"
    assert "A and B score the same" in repr(api.compare(result, from_command["id"]))
    assert "too short to judge" in repr(api.diagnose(run))
    assert asdict(api.diagnose(run)) == rnowflow("doctor", run.id, "--json").json

    merged = api.export(run, "merged", merge=True)
    assert (Path(merged), merged.step, merged.is_adapter) == (tmp_path / "merged", 2, False)
    assert (merged.dir / "model.safetensors").is_file()
    with pytest.raises(api.Refused, match="has no step 3"):
        run.episodes(3)


def test_a_run_on_rows_keeps_its_project_and_resumes_exactly_after_a_move(rnowflow, tiny_model, tmp_path):
    whole = train_on_rows(tiny_model, steps=4, eval_rows=ROWS[:1])
    half = train_on_rows(tiny_model, steps=1, eval_rows=ROWS[:1])
    assert whole.step == 4, "max_steps repeats the rows"
    for episode in whole.episodes():
        bonus = int(episode["messages"][0]["content"].split()[-1])
        assert episode["rewards"] == {"length": 0.5 * len(api.get_response(episode["messages"])) + bonus}

    shutil.move(half.dir, tmp_path / "moved")
    rnowflow("resume", "moved", "trainer.max_steps=4")
    assert weights(tmp_path / "moved") == weights(whole.dir)
    assert api.load_run("moved").project == tmp_path / "moved/project"

    greedy = api.evaluate(model=whole, temperature=0)
    assert greedy["reward/mean"] == whole.held_out[4]["reward/mean"]
    untrained = api.evaluate(whole.project, model=tiny_model, temperature=0)
    assert untrained["reward/mean"] == whole.held_out[0]["reward/mean"]


def test_rows_are_evaluated_with_a_runs_rewards_or_with_new_ones(tiny_model):
    weighted = {"reward.weights": {"length": 2}}
    run = train_on_rows(tiny_model, steps=1, overrides=weighted)
    new_rows = [{"prompt": "another", "bonus": 1000}]

    inherited = api.evaluate(model=run, rows=new_rows)
    assert 1000 <= inherited["rewards/length"] < 1100
    assert max(episode["tokens"] for episode in inherited.episodes()) <= 6

    assert inherited["reward/mean"] == 2 * inherited["rewards/length"]
    assert api.evaluate(model=run, rows=new_rows, rewards=[scaled_length(0.5)]).scores == inherited.scores

    def constant(args, messages):
        return 0.25

    replaced = api.evaluate(model=run, rows=new_rows, rewards=[constant])
    assert replaced.scores == {"pass@1": 0, "reward/mean": 0.25, "rewards/constant": 0.25}
    assert max(episode["tokens"] for episode in replaced.episodes()) <= 6
    assert api.evaluate(eval_id=replaced["id"], model=tiny_model).scores == replaced.scores


def test_a_resume_takes_corrected_rewards_and_keeps_the_old_ones_if_it_is_refused(tiny_model, caplog):
    run = train_on_rows(tiny_model, steps=1)
    further = {"trainer.max_steps": 2}
    before = {file: file.read_bytes() for file in run.project.rglob("*") if file.is_file()}

    def misnamed(args, messages):
        return 1.0

    with pytest.raises(api.Refused, match=r"rows:1: .*length"):
        api.resume(run, rewards=[misnamed], overrides=further)
    with pytest.raises(api.Refused, match="keeps its project in its own folder"):
        api.resume(run, project=".", overrides=further)
    with pytest.raises(api.Refused, match="no step would use the new functions"):
        api.resume(run, rewards=[scaled_length(0)])
    assert {file: file.read_bytes() for file in before} == before

    assert api.resume(run, rewards=[scaled_length(0), misnamed], overrides=further) == run
    assert "The reward misnamed never runs" in caplog.text
    assert {episode["total"] for episode in run.episodes(2)} <= {0, 1, 2, 3}


def test_the_command_that_a_refused_resume_suggests_trains_on_the_runs_own_rows(rnowflow, tiny_model, tmp_path):
    run = train_on_rows(tiny_model, steps=1)
    with pytest.raises(api.Refused) as refused:
        api.resume(run, overrides={"trainer.learning_rate": 0.5})
    rnowflow(*shlex.split(refused.value.problems.found[0].fix.partition("rnowflow ")[2]))
    new = api.load_run()
    assert (new.project, new.dir.parent) == (run.project, tmp_path / "runs")
    assert (new.config["trainer"]["learning_rate"], new.config["model"]["path"]) == (0.5, str(run.model_dir))


def test_a_shaping_reward_that_blocks_every_pass_is_named(tiny_model, caplog):
    rewards = {"correct": lambda args, messages: 1.0, "concise": lambda args, messages: 0.5}
    arguments = {"model": tiny_model, "rows": ROWS[:1], "rewards": rewards}
    assert api.evaluate(**arguments, overrides=SMALL)["pass@1"] == 0
    assert "concise never reaches 1 (its best is 0.5)" in caplog.text
    assert "reward.pass_on=[correct]" in caplog.text
    assert api.evaluate(**arguments, overrides=SMALL | {"reward.pass_on": ["correct"]})["pass@1"] == 1


def test_rows_with_completions_are_trained_on_by_sft(tiny_model):
    from datasets import Dataset

    rows = Dataset.from_dict({"prompt": ["a", "b"], "completion": ["yes", "no"]})
    overrides = {"tracker": "none", "trainer": {"max_steps": 3, "learning_rate": 0.01}}
    run = api.train(rows=rows, model=tiny_model, overrides=overrides)
    assert run.config["algorithm"]["name"] == "sft"
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"]
    assert api.evaluate(model=run, rows=rows)["loss"] < run.metrics[-1]["loss"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": [*ROWS, {"messages": [{"role": "nobody", "content": "x"}]}]}, r"^rows:5: .*nobody"),
        ({"overrides": {"trainer.max_step": 1}}, r"^overrides: .*\n.*trainer.max_steps"),
        ({"overrides": {"model.path": "other"}}, "`model` and the override model.path"),
        ({"model": None}, "no model is named"),
        ({"model": "/no/such/model"}, "is not a folder"),
        ({"model": 7}, "`model` must be a name or a path"),
        ({"project": "."}, "`project` and `rows` both"),
        ({"rows": None}, "`rewards` goes with `rows`"),
        ({"algo": "sft"}, "rewards are given, but sft"),
        ({"on_step": 3}, "`on_step` is not a function"),
    ],
)
def test_bad_arguments_are_refused_by_name_and_leave_nothing(arguments, message, tiny_model, tmp_path):
    with pytest.raises(api.Refused, match=message):
        train_on_rows(**{"model": tiny_model} | arguments)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "arguments", [{"k": 0}, {"k": [1.5]}, {"temperature": -1}, {"max_samples": 0}, {"num_rollouts": True}]
)
def test_evaluate_refuses_numbers_out_of_range(arguments, project):
    with pytest.raises(api.Refused, match=f"`{next(iter(arguments))}` is"):
        api.evaluate(project, **arguments)


def test_an_empty_folder_is_refused_and_never_means_the_demo():
    for function in (api.train, api.evaluate):
        with pytest.raises(api.Refused, match=r"config\.yml"):
            function()
