"""What a sweep does around its jobs. Real jobs are run in test_tracking."""

import pytest

from rnowflow import cli
from rnowflow.workflows import sweep
from rnowflow.workflows.sweep_jobs import JobExits
from tests.support.projects import CONFIG, weights, write_project


@pytest.fixture(autouse=True)
def jobs_in_this_process(monkeypatch):
    monkeypatch.setattr(
        sweep, "run_jobs", lambda jobs, *_: JobExits([cli.run(["run", *job.arguments]) for job in jobs])
    )


def test_a_list_of_models_is_one_run_each_and_one_failure_spares_the_rest(rnowflow, tmp_path, tiny_model):
    project = write_project(tmp_path / "project", config=CONFIG.replace("{model}", f"[broken, {tiny_model}]"))
    (project / "broken").mkdir()
    (project / "broken/config.json").write_text("{}")
    table = rnowflow("run", "-d", project, "run.dir=sweep", status=1).out.splitlines()[-2:]
    assert "not started" in table[0]
    assert "finished" in table[1]
    assert weights(tmp_path / "sweep/1")


def test_a_bad_value_in_any_job_is_refused_before_the_first_starts(rnowflow, project):
    assert "can't be -1" in rnowflow("-m", "-d", project, "trainer.learning_rate=1e-4,-1", status=2).err
    assert not (project / "runs").exists()


def test_every_job_starts_from_the_run_that_was_last_before_the_sweep(rnowflow, project, tmp_path):
    rnowflow("-d", project, "trainer.max_steps=1", "run.dir=first")
    rnowflow("-m", "-d", project, "model.path=last", "seed=0,1", "trainer.max_steps=1", "run.dir=sweep")
    assert rnowflow("status", "sweep/1", "--json").json["started_from"] == str(tmp_path / "first/model")
