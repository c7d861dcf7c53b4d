"""Sweeps. Most tests here run the jobs in this process, which spares each the import of torch."""

import pytest

from rnowflow import cli
from rnowflow.workflows import sweep
from rnowflow.workflows.sweep_jobs import JobExits
from tests.support.projects import CONFIG, weights, write_project


@pytest.fixture
def jobs_in_this_process(monkeypatch):
    monkeypatch.setattr(
        sweep, "run_jobs", lambda jobs, *_: JobExits([cli.run(["run", *job.arguments]) for job in jobs])
    )


@pytest.mark.usefixtures("jobs_in_this_process")
def test_a_list_of_models_is_one_run_each_and_one_failure_spares_the_rest(rnowflow, tmp_path, tiny_model):
    project = write_project(tmp_path / "project", config=CONFIG.replace("{model}", f"[broken, {tiny_model}]"))
    (project / "broken").mkdir()
    (project / "broken/config.json").write_text("{}")
    table = rnowflow("run", "-d", project, "run.dir=sweep", "trainer.max_steps=1", status=1).out.splitlines()[-2:]
    assert "not started" in table[0]
    assert "finished" in table[1]
    assert weights(tmp_path / "sweep/1")


def test_a_bad_value_in_any_job_is_refused_before_the_first_starts(rnowflow, project):
    assert "can't be -1" in rnowflow("-m", "-d", project, "trainer.learning_rate=1e-4,-1", status=2).err
    assert not (project / "runs").exists()


@pytest.mark.usefixtures("jobs_in_this_process")
def test_every_job_starts_from_the_run_that_was_last_before_the_sweep(rnowflow, project, tmp_path):
    rnowflow("-d", project, "trainer.max_steps=1", "run.dir=first")
    rnowflow("-m", "-d", project, "model.path=last", "seed=0,1", "trainer.max_steps=1", "run.dir=sweep")
    assert rnowflow("status", "sweep/1", "--json").json["started_from"] == str(tmp_path / "first/model")


@pytest.mark.slow
def test_json_is_one_object_with_the_overrides_id_and_state_of_each_job(rnowflow, project, tiny_model):
    (broken := project / "broken").mkdir()
    (broken / "config.json").write_text("{}")
    models = f"model.path={tiny_model},{broken}"
    result = rnowflow("-m", "-d", project, models, "trainer.max_steps=1", "run.dir=sweep", "--json", status=1)
    first_id = rnowflow("status", "sweep/0", "--json").json["id"]
    assert result.json["state"] == "failed"
    assert [(job["overrides"][0], job["id"], job["state"]) for job in result.json["jobs"]] == [
        (f"model.path={tiny_model}", first_id, "finished"),
        (f"model.path={broken}", None, "not started"),
    ]
