"""A team's cluster, through a real Ray Jobs server."""

import shutil
import signal
import stat
import sys

import pytest

from tests.support.clusters import needs_isolation
from tests.support.projects import REWARDS, read_until, row, wait_until, weights, write_project


@pytest.fixture
def login(rnowflow, cluster):
    def log_in(*options, token=cluster.token, python=sys.executable, status=0):
        address = f"http://127.0.0.1:{cluster.jobs_port}"
        return rnowflow("login", address, "--token", token, "--python", python, *options, status=status)

    return log_in


@pytest.mark.cluster
@needs_isolation
def test_only_a_cluster_that_works_is_saved_and_only_for_its_owner(login, rnowflow, cluster, tmp_path):
    assert "refused the token" in login(token="a-wrong-token", status=2).err
    assert "did not run" in login(python="/no/python", status=2).err
    assert "no MLflow server answers" in login("--mlflow-uri", "http://127.0.0.1:9", status=2).err
    assert not (file := tmp_path / "home/clusters.json").exists()

    login("--name", "first")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert cluster.token in file.read_text()
    assert cluster.token not in rnowflow("orgs", "--json").out
    rnowflow("logout")
    assert not file.exists()


@pytest.mark.cluster
@needs_isolation
@pytest.mark.thorough
def test_a_submitted_run_outlives_its_terminal_and_is_watched_stopped_and_downloaded(
    login, rnowflow, spawn, cluster, tmp_path, tiny_model
):
    rewards = REWARDS.replace("    return", "    import os\n    assert os.environ['SOME_KEY']\n    return")
    project = write_project(
        tmp_path / "tickets", "model", rows=[row(f"question {index}") for index in range(4)], rewards=rewards
    )
    shutil.copytree(tiny_model, project / "model")
    (project / ".env").write_text("SOME_KEY=the-value")
    store = tmp_path / "team.db"
    login("--name", "team", "--mlflow-uri", f"sqlite:///{store}")
    refused = rnowflow("run", "-d", project, "trainer.lr=1", "--json", status=2)
    assert "unknown key trainer.lr" in refused.err
    assert (refused.json["ok"], refused.json["cluster"]) == (False, "team")

    terminal = spawn("run", "-d", project, "trainer.num_epochs=100000", "tracker=mlflow")
    read_until(terminal, "\nstep ")
    terminal.send_signal(signal.SIGHUP)
    terminal.wait()
    shutil.rmtree(project)

    (listed,) = rnowflow("status", "--json").json
    assert (listed["state"], listed["cluster"], listed["id"].startswith("tickets-")) == ("running", "team", True)
    wait_until(lambda: rnowflow("status", "last", "--json").json["step"] > listed["step"] + 1)
    wait_until(store.exists)
    assert "has stopped" in rnowflow("stop", listed["id"], "--save-model").out
    assert "Using runtime=ray" not in rnowflow("logs", "last", "-n", "3").out
    assert "findings" in rnowflow("doctor", "last", "--json").json

    assert "Wrote the adapter" in rnowflow("download", listed["id"], "-o", "run/model").out
    (remote_run,) = cluster.folder.glob(f"home-0/rnowflow/submitted/*/tickets/runs/{listed['id']}")
    assert weights(tmp_path / "run") == weights(remote_run)
    assert (tmp_path / "run/model/README.md").is_file()
    assert not list(cluster.folder.glob("session_latest/logs/*.tar"))
    refused = rnowflow("download", "last", "--step", "99999", "--json", status=2)
    assert "no whole checkpoint of step 99999" in refused.err
    assert refused.json["ok"] is False

    steps = rnowflow("status", "last", "--json").json["step"] + 2
    assert f"after {steps} steps" in rnowflow("resume", "last", f"trainer.max_steps={steps}", "tracker=none").err
    detached = rnowflow("resume", "last", "trainer.max_steps=100000", "--detach", "--json").json
    assert (detached["id"], detached["state"], detached["dir"]) == (listed["id"], "running", str(remote_run))
    assert "has stopped" in rnowflow("stop", "last").out
