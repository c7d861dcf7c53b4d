"""Whole runs on a tiny model."""

import asyncio
import json
import shutil
from statistics import fmean

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from rnowflow.modeling import compute
from rnowflow.project.load import load_project
from rnowflow.runs.checkpoints import Progress
from rnowflow.runs.folder import RunFolder
from rnowflow.training.schedule import Schedule
from tests.support.episodes import RL
from tests.support.projects import REWARDS, jsonl, metrics, rollouts, row, weights
from tests.support.runs import ONE_WORKER_CONFIG, reward_returning, train_shared_run, write_one_worker_project
from tests.support.tiny import CHAT_TEMPLATE, make_model, make_tokenizer, plain_logprobs

WARM_UP = "data.batch_size=1", "trainer.warmup_steps=2"


@pytest.fixture
def project(tmp_path, tiny_model):
    return write_one_worker_project(tmp_path / "project", tiny_model)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    """A run of the default project with three held-out rows. Tests must not change it."""
    files = {"eval.jsonl": jsonl(row(f"held out {n}") for n in range(3))}
    project = write_one_worker_project(tmp_path_factory.mktemp("finished") / "project", tiny_model, files=files)
    return train_shared_run(project)


def slow_except(quick, cases):
    return [case if case == quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("algorithm", slow_except("grpo", RL))
def test_every_algorithm_learns_a_toy_task(algorithm, rnowflow, project, tmp_path):
    sizes = "data.batch_size=5", "data.group_size=8", "trainer.num_epochs=12", "model.qlora_rank=16"
    rates = "trainer.learning_rate=0.01", "rollout.temperature=0.5"
    rnowflow("-d", project, f"algo={algorithm}", *sizes, *rates, "run.dir=run")
    steps = metrics(tmp_path / "run")
    assert steps[0]["reward/mean"] < 0.3
    assert fmean(step["reward/mean"] for step in steps[-2:]) > 0.7
    assert max(step["logprob/max_gap"] for step in steps) < 1e-3


@pytest.mark.parametrize("loss_fn", slow_except("ppo", ["ppo", "importance_sampling"]))
@pytest.mark.parametrize("adv_estimator", slow_except("gae", ["grpo", "gae", "reinforce"]))
def test_every_pair_of_reinforcenows_two_keys_trains(loss_fn, adv_estimator, rnowflow, project, tmp_path):
    keys = f"algorithm.loss_fn={loss_fn}", f"algorithm.adv_estimator={adv_estimator}"
    rnowflow("-d", project, *keys, "trainer.max_steps=2", "run.dir=run")
    first, second = metrics(tmp_path / "run")
    assert first["grad_norm"] > 0 == first["kl"] < second["kl"]
    assert ("critic/loss" in first) == (adv_estimator == "gae")


@pytest.mark.parametrize("tuning", slow_except("full", ["qlora", "full"]))
def test_other_tunings_keep_the_sampler_in_step_and_can_be_chained(tuning, rnowflow, tmp_path):
    make_model(hidden_size=64, intermediate_size=64, head_dim=16).save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    project = write_one_worker_project(tmp_path / "project", tmp_path / "base")
    output = rnowflow(
        "-d", project, f"model.tuning={tuning}", "trainer.activation_checkpointing=always", "run.dir=first"
    ).err
    next_tuning = "lora" if tuning == "full" else "full"
    rnowflow(
        "-d", project, f"model.tuning={next_tuning}", "model.path=first", "trainer.max_steps=2", "run.dir=second"
    )
    assert "slower path" not in output
    for run in (metrics(tmp_path / "first"), metrics(tmp_path / "second")):
        assert max(step["logprob/max_gap"] for step in run) < 1e-3
        assert run[0]["kl"] == 0 < run[1]["kl"]

    loader = AutoModelForCausalLM if tuning == "full" else AutoPeftModelForCausalLM
    (segment,) = rollouts(tmp_path / "second")[0]["segments"]
    expected = plain_logprobs(
        loader.from_pretrained(tmp_path / "first/model").eval(), segment["tokens"], segment["sampled"]
    )
    torch.testing.assert_close(torch.tensor(segment["logprobs"]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]), ("cosine", [0.5, 1, 1, 0.75, 0.25])],
)
def test_warm_up_and_schedules(schedule, expected, project):
    loaded = load_project(project, [*WARM_UP, f"trainer.lr_schedule={schedule}"])
    lr_scale = Schedule(loaded.train, loaded.settings.config).lr_scale
    assert [lr_scale(Progress(step, rows=step)) for step in range(5)] == pytest.approx(expected)


def test_the_learner_follows_the_schedule(rnowflow, project, tmp_path):
    rnowflow("-d", project, *WARM_UP, "trainer.lr_schedule=cosine", "run.dir=run")
    lr_scales = [step["learning_rate"] / 0.02 for step in metrics(tmp_path / "run")]
    assert lr_scales == pytest.approx([0.5, 1, 1, 0.75, 0.25])


def test_a_run_leaves_its_folder_and_tells_the_user(rnowflow, project):
    (project / "eval.jsonl").write_text(jsonl([row("held out")]))
    result = rnowflow("run", "-d", project, "rollout.temperature=0.5")
    (run,) = (project / "runs").iterdir()
    steps = metrics(run)

    assert [step["step"] for step in steps] == [1, 2, 3]
    assert {"loss", "time/step", "reward/mean", "tokens/sampled", "logprob/max_gap"} <= steps[0].keys()
    assert max(step["logprob/max_gap"] for step in steps) < 1e-3
    assert steps[0]["kl"] == 0 < steps[2]["kl"]
    assert sorted(rollout["entry"] for step in (1, 2, 3) for rollout in rollouts(run, step)) == sorted(
        [0, 1, 2, 3, 4] * 4
    )
    assert json.loads((run / "run.json").read_text())["format_version"] == 1
    assert "step 3/3  reward" in result.err
    for text in ("Held-out accuracy", "held out", "Before:", "After:", str(run / "model")):
        assert text in result.out
    (listed,) = rnowflow("status", "--json").json
    assert (listed["id"], listed["state"], listed["step"]) == (run.name, "finished", 3)


def test_the_model_loads_in_plain_peft_and_a_new_run_goes_on_from_it(rnowflow, project, tmp_path, finished):
    RunFolder(finished).add_to_index()
    run_id = rnowflow("status", "--json").json[0]["id"]
    rnowflow("run", "-d", project, "run.dir=second", f"model.path={run_id}", "trainer.max_steps=1")

    model = AutoPeftModelForCausalLM.from_pretrained(finished / "model").eval()
    (segment,) = rollouts(tmp_path / "second")[0]["segments"]
    expected = plain_logprobs(model, segment["tokens"], segment["sampled"])
    torch.testing.assert_close(torch.tensor(segment["logprobs"]), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(
        expected, plain_logprobs(make_model(), segment["tokens"], segment["sampled"]), atol=0.01
    )
    assert AutoTokenizer.from_pretrained(finished / "model").chat_template.endswith(CHAT_TEMPLATE)
    assert metrics(tmp_path / "second")[0]["kl"] == 0
    assert weights(tmp_path / "second") != weights(finished)


def test_the_learner_trains_the_sampled_ids_not_their_text_encoded_again(finished):
    tokenizer, recoded = make_tokenizer(), 0
    for rollout in rollouts(finished):
        (segment,) = rollout["segments"]
        sampled = [segment["tokens"][position] for position in segment["sampled"]]
        recoded += tokenizer.encode(tokenizer.decode(sampled)) != sampled
    assert recoded > 0
    assert metrics(finished)[0]["logprob/max_gap"] < 1e-4


def test_a_seed_fixes_the_run_and_batching_does_not_change_it(rnowflow, project, tmp_path, finished):
    def sampled(run):
        return [rollout["messages"] for step in (1, 2, 3) for rollout in rollouts(run, step)]

    batching = "rollout.max_sequences=3", "trainer.micro_batch_tokens=1", "rollout.reward_workers=2"
    rnowflow("run", "-d", project, "run.dir=batched", *batching)
    rnowflow("run", "-d", project, "run.dir=reseeded", "seed=1")
    assert sampled(finished) == sampled(tmp_path / "batched") != sampled(tmp_path / "reseeded")


@pytest.mark.slow
def test_a_runs_threads_are_not_the_default_of_the_next(rnowflow, project):
    def threads(*overrides):
        rnowflow("run", "-d", project, "trainer.max_steps=1", *overrides)
        return asyncio.run(compute(torch.get_num_threads))

    usual = threads()
    assert (threads(f"runtime.threads={usual + 1}"), threads()) == (usual + 1, usual)


def test_a_failing_reward_counts_against_its_episode(rnowflow, tmp_path, tiny_model):
    rewards = reward_returning("1 / next(outcomes) - 1") + "outcomes = iter([0.5, 1, 0, 0.5])"
    project = write_one_worker_project(tmp_path / "project", tiny_model, rows=[row()], rewards=rewards)
    result = rnowflow("run", "-d", project, "run.dir=run")
    (step,) = metrics(tmp_path / "run")
    assert (step["episodes/errors"], step["episodes/failed"], step["reward/mean"]) == (0, 1, 0.5)
    (failed,) = (episode for episode in rollouts(tmp_path / "run") if episode["failure"])
    assert (failed["total"], failed["failure"]) == (0, "reward letters: ZeroDivisionError")
    assert failed["advantages"] == min(episode["advantages"] for episode in rollouts(tmp_path / "run")) < 0
    assert "train.jsonl:1: the reward letters failed" in result.err


def test_a_broken_reward_stops_the_run_early_with_the_users_traceback_and_it_can_go_on(
    rnowflow, tmp_path, tiny_model
):
    rewards = reward_returning("args.metadata['answer']")
    project = write_one_worker_project(tmp_path / "project", tiny_model, rows=[row()] * 12, rewards=rewards)
    error = rnowflow("run", "-d", project, "run.dir=run", "data.batch_size=4", status=1).err
    assert "rewards.py\", line 6, in letters\n    return args.metadata['answer']" in error
    assert "session.py" not in error
    assert rnowflow("status", "--json").json[0]["state"] == "failed"

    (project / "rewards.py").write_text(REWARDS)
    assert "Resuming after step 1" in rnowflow("resume", "run").err


def test_a_step_of_equal_rewards_says_why_nothing_was_learned(rnowflow, tmp_path, tiny_model):
    project = write_one_worker_project(tmp_path / "project", tiny_model, rewards=reward_returning("0.35"))
    error = rnowflow("run", "-d", project, "run.dir=run", "algorithm.kl_penalty_coef=0").err
    assert error.count("learned nothing") == 1
    assert [(step["grad_norm"], step["loss"]) for step in metrics(tmp_path / "run")] == [(0, 0)] * 3


def test_dapo_replaces_groups_without_spread_a_bounded_number_of_times(rnowflow, tmp_path, tiny_model):
    rows = [row(metadata={"varies": varies}) for varies in (1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 1)]
    rewards = reward_returning("__import__('random').random() * args.metadata['varies']")
    project = write_one_worker_project(tmp_path / "project", tiny_model, rows=rows, rewards=rewards)
    rnowflow("run", "-d", project, "run.dir=run", "algo=dapo", "algorithm.resamples=2", "data.shuffle=false")
    assert [step["groups/total"] for step in metrics(tmp_path / "run")] == [4, 6, 1]


def test_episodes_stay_within_the_context_and_a_prompt_that_fills_it_is_named(rnowflow, tmp_path, tiny_model):
    project = write_one_worker_project(tmp_path / "project", tiny_model, rows=[row("x" * 99), row("short")])
    arguments = "run", "-d", project, "rollout.max_tokens=null", "rollout.ignore_eos=true"
    assert (
        "train.jsonl:1: the prompt's 118 tokens"
        in rnowflow(*arguments, "rollout.max_context_window=30", "run.dir=run").err
    )
    sampled = [rollout for rollout in rollouts(tmp_path / "run") if rollout["segments"]]
    assert [(len(rollout["segments"][0]["tokens"]), rollout["ended"]) for rollout in sampled] == [
        (30, "length")
    ] * 4
    assert "none of the first 2 rows" in rnowflow(*arguments, "rollout.max_context_window=9", status=2).err


@pytest.mark.slow
def test_an_episode_past_its_time_limit_fails_but_not_those_that_waited_for_it(rnowflow, tmp_path, tiny_model):
    rewards = reward_returning("__import__('time').sleep(args.metadata['sleep']) or 1")
    rows = [row(metadata={"sleep": seconds}) for seconds in (60, 0)]
    project = write_one_worker_project(tmp_path / "project", tiny_model, rows=rows, rewards=rewards)
    queueing = "data.group_size=2", "data.shuffle=false"
    rnowflow("run", "-d", project, "run.dir=run", "rollout.rollout_timeout=0.7", *queueing)
    assert {(rollout["entry"], rollout["ended"] == "timeout") for rollout in rollouts(tmp_path / "run")} == {
        (0, True),
        (1, False),
    }


@pytest.mark.parametrize("included", [False, True])
def test_rewards_see_the_thinking_only_if_asked_and_no_tag_closes_it_for_the_model(included, rnowflow, tmp_path):
    make_model().save_pretrained(tmp_path / "thinker")
    make_tokenizer(CHAT_TEMPLATE + "{% if add_generation_prompt %}<think>{% endif %}").save_pretrained(
        tmp_path / "thinker"
    )
    seen = "[tag in messages[-1]['content'] for tag in ('<think>', '</think>')] == [True, False]"
    rewards = reward_returning(f"({seen}) or 'reasoning_content' in messages[-1]")
    project = write_one_worker_project(tmp_path / "project", tmp_path / "thinker", rewards=rewards)
    overrides = f"rollout.include_thinking={included}", "rollout.thinking_tokens=0"
    assert rnowflow("eval", "-d", project, "--json", *overrides).json["pass@1"] == included


def test_val_split_is_held_out_of_training(rnowflow, project, tmp_path):
    rnowflow("run", "-d", project, "run.dir=run", "data.val_split=0.4", "seed=3")
    trained = {
        rollout["messages"][0]["content"] for step in (1, 2) for rollout in rollouts(tmp_path / "run", step)
    }
    result = json.loads((tmp_path / "run/evals/step-000002.json").read_text())
    held_out = {sample["messages"][0]["content"] for sample in result["samples"]}
    assert (len(trained), len(held_out), len(trained | held_out)) == (3, 2, 5)
    assert rnowflow("eval", "-d", project, "-m", "run", "-t", 0, "--json").json["samples"] == result["samples"]


@pytest.mark.slow
def test_held_out_rows_are_capped_and_those_that_fail_count_against_the_model(rnowflow, tmp_path, tiny_model):
    rewards, good, bad = reward_returning("args.metadata['a']"), row(metadata={"a": 1}), row()
    project = write_one_worker_project(tmp_path / "project", tiny_model, rows=[good], rewards=rewards)
    (project / "eval.jsonl").write_text(jsonl([good, bad, bad]))
    output = rnowflow("run", "-d", project).out
    assert ("33.3%" in output, "2 failed" in output) == (True, True), output
    (project / "eval.jsonl").write_text(jsonl([good] * 9))
    assert "4 entries" in rnowflow("run", "-d", project, "data.eval_rows=4").out
    (project / "eval.jsonl").write_text(jsonl([bad]))
    assert "project/eval.jsonl:1: the reward letters failed" in rnowflow("run", "-d", project).err
    assert rnowflow("check", "-d", project, "data.eval_file=false", "--json").json["held_out"] == 0
    (project / "eval.jsonl").write_text(jsonl([{"question": "for another program"}]))
    assert "eval.jsonl is not used" in rnowflow("check", "-d", project).err


def test_eval_passes_an_entry_only_if_every_reward_reaches_the_threshold(rnowflow, tmp_path, tiny_model):
    rewards = (
        reward_returning("args.metadata['a']") + "@reward\ndef other(args, messages): return args.metadata['b']"
    )
    scores = [{"a": 1, "b": 1}, {"a": 2, "b": 0.5}, {"a": 0, "b": 0}, {"a": 1, "b": 3}, {"a": 1}]
    rows = jsonl(row(rewards=["letters", "other"], metadata=metadata) for metadata in scores)
    project = write_one_worker_project(
        tmp_path / "project", tiny_model, rewards=rewards, files={"other.jsonl": rows}
    )
    arguments = "eval", "-d", project, "--file", "other.jsonl", "--json"
    result = rnowflow(*arguments).json
    assert (result["pass@1"], result["reward/mean"], result["entries"], result["errors"]) == (0.4, 1.7, 5, 0)
    assert result["failed"] == 1
    assert rnowflow(*arguments, "--pass-threshold", 0.5).json["pass@1"] == 0.6


def test_eval_of_a_run_and_of_its_base_repeat_what_training_measured(rnowflow, finished):
    before, after = (json.loads(file.read_text())["samples"] for file in sorted((finished / "evals").iterdir()))
    project = finished.parent / "project"
    assert rnowflow("eval", "-d", project, "-t", 0, "--json").json["samples"] == before != after
    assert rnowflow("eval", "--model", finished, "-t", 0, "--json").json["samples"] == after
    assert rnowflow("eval", "--model", finished, "-t", 1, "--json").json["samples"] != after


def test_a_run_never_overwrites_a_folder(rnowflow, project, finished):
    assert "not an empty folder" in rnowflow("run", "-d", project, "run.dir=project", status=2).err
    shutil.copytree(finished, "run")
    assert "rnowflow resume run" in rnowflow("run", "-d", project, "run.dir=run", status=2).err


@pytest.mark.slow
def test_odd_text_and_paths_survive_a_run_and_a_resume(rnowflow, tmp_path, tiny_model):
    config = ONE_WORKER_CONFIG.replace("toy", "'日本 ${oc.env:HOME}'")
    project = write_one_worker_project(
        tmp_path / "prøject (1)", tiny_model, config=config, rows=[row("é ${x}")] * 4
    )
    rnowflow("run", "-d", project, "trainer.max_steps=1")
    (run,) = (project / "runs").iterdir()
    rnowflow("resume", run, "trainer.max_steps=2")
    assert "日本 ${oc.env:HOME}" in (run / "config.yaml").read_text()
    assert rollouts(run, 2)[0]["messages"][0]["content"] == "é ${x}"
