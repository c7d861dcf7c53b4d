"""`--detach`, `status`, `logs`, `stop`, and a run's budget."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from rnowflow.runs.folder import RunFolder
from rnowflow.workflows.progress import duration
from tests.support.projects import REWARDS, metrics, wait_until, write_project

# While the file `hold` is there, a run stays in its third step.
PAUSING_REWARDS = REWARDS.replace(
    "    return",
    """    import os, time
    while os.path.exists("hold") and os.path.exists("../run/rollouts/step-000002.jsonl"):
        open("held", "w").write(str(os.getppid()))
        time.sleep(0.05)
    print("\\x1b[2J[red]")
    return""",
)


@pytest.fixture
def project(tmp_path, tiny_model):
    yield write_project(tmp_path / "project", tiny_model, rewards=PAUSING_REWARDS, files={"hold": ""})
    (tmp_path / "project/hold").unlink(missing_ok=True)


def trainer(project):
    """Wait until the run is held, and return its process."""
    wait_until(lambda: (project / "held").exists() and (project / "held").read_text())
    return psutil.Process(int((project / "held").read_text() or trainer(project).pid))


@pytest.mark.slow
def test_a_detached_run_is_watched_stopped_and_resumed(rnowflow, spawn, project):
    starter = spawn(
        "run", "-d", project, "--detach", "run.dir=run", "runtime.price_per_hour=3600", start_new_session=True
    )
    output, _ = starter.communicate()
    run_id = RunFolder(Path("run")).record()["id"]
    assert (starter.returncode, "Loading" in output, f"rnowflow logs -f {run_id}" in output) == (0, True, True)
    assert os.getsid(trainer(project).pid) != starter.pid, "it would get the terminal's hang-up"
    assert "running  2/3" in rnowflow("status").out
    assert "holds a run" in rnowflow("run", "-d", project, "run.dir=run", status=2).err

    follower = spawn("logs", "-f", run_id)
    assert any("step 2/3" in line for line in follower.stdout)
    stopped = rnowflow("stop", run_id, "--save-model").out
    assert "The run has stopped, after step 2" in follower.communicate()[0]
    status = rnowflow("status", run_id, "--json").json
    assert (
        f"has stopped, after step 2. Duration: {duration(status['seconds'])}. Cost: ${status['cost']:.2f}"
        in stopped
    )
    assert status["cost"] == pytest.approx(status["seconds"])
    assert {path.name for path in Path("run/model").iterdir()} > {"adapter_model.safetensors", "tokenizer.json"}
    assert not list(Path("run/model").glob("*.pt"))
    assert "had already stopped" in rnowflow("stop", "run").out

    (project / "hold").unlink()
    rnowflow("resume", "last")
    assert rnowflow("status", "--json").json[0]["seconds"] > status["seconds"]
    assert "\\x1b[2J[red]" in rnowflow("logs").out
    assert rnowflow("logs", "run", "-n", 1).out.endswith("The run has finished, after step 3.\n")


def test_the_refusal_of_a_detached_run_reaches_its_user(rnowflow, project):
    refused = rnowflow("run", "-d", project, "--detach", "--json", "trainer.max_step=1", status=2)
    assert "did you mean" in refused.err
    assert "did you mean" in refused.json["problems"][0]["fix"]
    assert not list(Path("home/detached").iterdir())


@pytest.mark.slow
def test_a_detached_run_that_dies_has_failed(rnowflow, project):
    detached = rnowflow("-d", project, "--detach", "run.dir=run", "--json").json
    assert detached == {
        "id": RunFolder(Path("run")).record()["id"],
        "state": "running",
        "dir": str(Path.cwd() / "run"),
    }
    trainer(project).send_signal(signal.SIGKILL)
    assert "The run's process died" in rnowflow("logs", "-f", "run", status=1).err
    assert "had already failed" in rnowflow("stop", "run").out
    assert "no model" in rnowflow("stop", "run", "--save-model", status=2).err
    assert "step 2/3" in Path("run/output.log").read_text()


def test_a_run_stops_and_saves_at_its_budget(rnowflow, project, tmp_path, monkeypatch):
    # An hour passes once the run is held.
    clock = type("Clock", (), {"monotonic": lambda: time.monotonic() + 3600 * (project / "held").exists()})
    monkeypatch.setattr("rnowflow.runs.meter.time", clock)
    output = rnowflow("run", "-d", project, "run.dir=run", "runtime.price_per_hour=2", "trainer.max_billing=1").out
    assert "Reached trainer.max_billing, and saved after step 2" in output
    assert "Cost: $2.0" in output
    assert Path("run/model/adapter_model.safetensors").is_file()
    assert "stopped  2/3" in rnowflow("status").out
    assert "had already stopped, after step 2" in rnowflow("stop", "last").out
    assert "step 2/3" in rnowflow("logs").out

    for name in ("hold", "held"):
        (project / name).unlink()
    assert "add a larger trainer.max_billing" in rnowflow("resume", "run", status=2).err
    rnowflow("resume", "run", "trainer.max_billing=5")
    assert len(metrics(tmp_path / "run")) == 3


def test_two_processes_cannot_write_one_run(rnowflow, project, tmp_path):
    with RunFolder(tmp_path / "run").writing():
        assert "another process" in rnowflow("run", "-d", project, "run.dir=run", status=2).err


@pytest.mark.slow
def test_stopping_a_job_ends_its_detached_sweep(rnowflow, project):
    detached = rnowflow("-m", "-d", project, "seed=0,1", "--detach", "run.dir=sweep", "--json").json
    assert [(job["id"], job["state"]) for job in detached["jobs"]] == [
        (detached["id"], "running"),
        (None, "not started"),
    ]
    assert f"{detached['id']} has stopped" in rnowflow("stop", "last").out
    wait_until(lambda: "not started" in Path("sweep/0/output.log").read_text())
    assert not Path("sweep/1").exists()
