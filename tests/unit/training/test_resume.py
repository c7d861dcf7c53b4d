"""However a run is interrupted, it resumes to the same result as an uninterrupted one."""

import errno
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import termios
from fcntl import ioctl

import psutil
import pytest

from rnowflow.learner.learner import Learner
from rnowflow.runs.folder import RunFolder
from rnowflow.training.recorder import Recorder
from rnowflow.training.stopping import stop_signals
from tests.support.projects import (
    REWARDS,
    is_running,
    jsonl,
    metrics,
    rollouts,
    row,
    wait_until,
    weights,
)
from tests.support.runs import train_shared_run, write_one_worker_project

TWO_EPOCHS = "trainer.num_epochs=2"

# Holds a run still, inside a reward and with a grandchild, once its third step is on disk.
STALLING = REWARDS.replace(
    "    return",
    """    import os, subprocess
    if os.path.exists("stall") and os.path.exists("../run/rollouts/step-000003.jsonl"):
        sleeper = subprocess.Popen(["sleep", "600"])
        open("stalled", "w").close()
        sleeper.wait()
    return""",
)


@pytest.fixture
def project(tmp_path, tiny_model):
    return write_one_worker_project(tmp_path / "project", tiny_model, rewards=STALLING)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("unbroken") / "project"
    return train_shared_run(write_one_worker_project(folder, tiny_model, rewards=STALLING), TWO_EPOCHS)


@pytest.fixture
def assert_as_unbroken(unbroken, tmp_path):
    def check():
        run = tmp_path / "run"
        assert weights(run) == weights(unbroken)
        assert metrics(run, timed=False) == metrics(unbroken, timed=False)
        assert [rollouts(run, step) for step in range(1, 7)] == [rollouts(unbroken, step) for step in range(1, 7)]

    return check


@pytest.fixture
def stalled(spawn, project):
    def start(*overrides):
        (project / "stall").touch()
        process = spawn("run", "-d", project, TWO_EPOCHS, "run.dir=run", "rollout.reward_workers=2", *overrides)
        wait_until(lambda: (project / "stalled").exists() or process.poll() is not None)
        assert process.poll() is None, process.stdout.read()
        (project / "stall").unlink()
        return process

    return start


def checkpoints(tmp_path):
    return sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir())


@pytest.mark.parametrize(
    "step", [2, pytest.param(3, marks=pytest.mark.slow)], ids=["inside an epoch", "at its end"]
)
def test_resuming(step, rnowflow, project, assert_as_unbroken):
    rnowflow("run", "-d", project, TWO_EPOCHS, "run.dir=run", f"trainer.max_steps={step}")
    assert "has finished" in rnowflow("resume", "run").out
    rnowflow("resume", "run", "~trainer.max_steps")
    assert_as_unbroken()


@pytest.mark.parametrize("overrides", [["algo=ppo"], ["model.tuning=full", "model.dtype=bfloat16"]])
@pytest.mark.slow
def test_a_critic_and_full_weights_are_in_the_checkpoint(overrides, rnowflow, project, tmp_path):
    rnowflow("run", "-d", project, *overrides, "run.dir=unbroken")
    rnowflow("run", "-d", project, *overrides, "run.dir=run", "trainer.max_steps=1")
    rnowflow("resume", "run", "~trainer.max_steps")
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")
    assert metrics(tmp_path / "run", timed=False) == metrics(tmp_path / "unbroken", timed=False)


@pytest.mark.slow
def test_after_kill_9_no_child_is_left_and_resume_redoes_the_unsaved_steps(stalled, rnowflow, assert_as_unbroken):
    process = stalled("trainer.save_step=2")
    assert rnowflow("status", "--json").json[0]["state"] == "running"
    assert "another process" in rnowflow("resume", "run", status=2).err
    children = psutil.Process(process.pid).children(recursive=True)
    assert "sleep" in [child.name() for child in children]

    process.kill()
    process.wait()
    wait_until(lambda: not any(is_running(child.pid) for child in children), 10)
    (listed,) = rnowflow("status", "--json").json
    assert (listed["state"], listed["step"]) == ("failed", 3)
    assert "Resuming after step 2" in rnowflow("resume", listed["id"]).err
    assert_as_unbroken()


@pytest.mark.slow
def test_a_run_saves_when_its_terminal_closes(rnowflow, project, tmp_path, assert_as_unbroken):
    (project / "stall").touch()
    window, terminal = pty.openpty()

    def own_the_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # these tests may run under nohup
        ioctl(0, termios.TIOCSCTTY, 0)

    command = [sys.executable, "-m", "rnowflow", "run", "-d", project, TWO_EPOCHS, "run.dir=run"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(command, **streams, start_new_session=True, preexec_fn=own_the_terminal) as process:
        os.close(terminal)
        while not (project / "stalled").exists():
            os.read(window, 2**16)  # Keep reading, or the progress bar would block on a full terminal.
        os.close(window)
        assert process.wait(20) == 128 + signal.SIGHUP
    (project / "stall").unlink()
    assert checkpoints(tmp_path) == ["step-000003"]
    assert RunFolder(tmp_path / "run").state() == "stopped"
    rnowflow("resume", "run")
    assert_as_unbroken()


def test_a_signal_between_steps_saves_the_last_one(rnowflow, project, tmp_path, monkeypatch):
    record = Recorder.record

    def record_then_signal(recorder, progress, *arguments):
        if progress.step == 2:
            signal.raise_signal(signal.SIGTERM)
        return record(recorder, progress, *arguments)

    monkeypatch.setattr(Recorder, "record", record_then_signal)
    rnowflow("run", "-d", project, "run.dir=run", status=128 + signal.SIGTERM)
    assert checkpoints(tmp_path) == ["step-000002"]
    assert RunFolder(tmp_path / "run").state() == "stopped"


def test_nohup_is_respected():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert stop_signals() == [signal.SIGINT, signal.SIGTERM]
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.slow
def test_a_signal_saves_and_exits_at_once(stalled, rnowflow, tmp_path, assert_as_unbroken):
    process = stalled()
    process.send_signal(signal.SIGTERM)
    output, _ = process.communicate(timeout=20)
    assert process.returncode == 128 + signal.SIGTERM
    assert "Stopped and saved after step 3" in output
    assert "Traceback" not in output
    assert checkpoints(tmp_path) == ["step-000003"]
    assert rnowflow("status", "--json").json[0]["state"] == "stopped"
    assert "checkpoint of step 3" in rnowflow("eval", "-m", "run").err
    rnowflow("resume", "run")
    assert_as_unbroken()


@pytest.mark.parametrize("saves_that_work", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_a_full_disk_leaves_the_last_whole_checkpoint(
    saves_that_work, rnowflow, project, tmp_path, monkeypatch, assert_as_unbroken
):
    save, saves = Learner.save, []

    def save_until_full(learner, folder):
        saves.append(folder)
        if len(saves) > saves_that_work:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(learner, folder)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "save", save_until_full)
        error = rnowflow(
            "run", "-d", project, TWO_EPOCHS, "run.dir=run", "trainer.checkpoint_minutes=0", status=1
        ).err
    assert "No space left" in error
    assert "Traceback" not in error
    assert len(checkpoints(tmp_path)) == saves_that_work
    rnowflow("resume", "run")
    assert_as_unbroken()


@pytest.mark.slow
def test_torn_files_are_skipped(rnowflow, project, tmp_path, assert_as_unbroken):
    rnowflow(
        "run", "-d", project, TWO_EPOCHS, "run.dir=run", "trainer.checkpoint_minutes=0", "trainer.max_steps=4"
    )
    run = tmp_path / "run"
    (run / "checkpoints/.step-000005.partial").mkdir()
    (run / "checkpoints/step-000004/optimizer.pt").write_bytes(b"cut")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    error = rnowflow("resume", "run", "~trainer.max_steps").err
    assert "step-000004 is damaged" in error
    assert "Resuming after step 3" in error
    assert_as_unbroken()


def test_save_step_keeps_its_checkpoints_and_two_for_recovery_remain(rnowflow, project, tmp_path):
    rnowflow(
        "run", "-d", project, TWO_EPOCHS, "run.dir=run", "trainer.checkpoint_minutes=0", "trainer.save_step=3"
    )
    assert checkpoints(tmp_path) == [f"step-00000{step}" for step in (3, 4, 5, 6)]


@pytest.mark.slow
def test_a_run_keeps_its_config_and_may_move_with_its_project(rnowflow, project, tmp_path, assert_as_unbroken):
    rnowflow("run", "-d", project, TWO_EPOCHS, "run.dir=elsewhere", "trainer.max_steps=2")
    (tmp_path / "elsewhere").rename("run")
    project.rename("moved")
    assert "no such folder" in rnowflow("resume", "run", "~trainer.max_steps", status=2).err
    (tmp_path / "moved/config.yml").rename("config.saved")
    rnowflow("resume", "run", "-d", "moved", "~trainer.max_steps")
    (tmp_path / "config.saved").rename("moved/config.yml")
    (tmp_path / "moved").rename(project)
    assert_as_unbroken()


@pytest.mark.slow
def test_a_run_saves_when_the_reader_of_its_output_has_gone(stalled, tmp_path):
    process = stalled()
    process.stdout.close()
    process.send_signal(signal.SIGINT)
    process.wait(20)
    assert checkpoints(tmp_path) == ["step-000003"]
    assert RunFolder(tmp_path / "run").state() == "stopped"


def test_a_trained_model_is_not_trained_again_from_nothing(rnowflow, project, tmp_path):
    rnowflow("run", "-d", project, "run.dir=run")
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert "no intact checkpoint" in rnowflow("resume", "run", TWO_EPOCHS, status=2).err
    assert len(metrics(tmp_path / "run")) == 3
    assert RunFolder(tmp_path / "run").state() == "finished"


@pytest.mark.slow
def test_a_run_outlives_the_adapter_that_it_started_from(rnowflow, project, tmp_path):
    rnowflow("run", "-d", project, "run.dir=first", "trainer.max_steps=1")
    rnowflow("run", "-d", project, "run.dir=unbroken", "-m", "first")
    rnowflow("run", "-d", project, "run.dir=run", "-m", "first", "trainer.max_steps=1")
    shutil.rmtree(tmp_path / "first")
    rnowflow("resume", "run", "~trainer.max_steps")
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")


def test_what_would_change_the_run_is_refused(rnowflow, project, tmp_path):
    rnowflow("run", "-d", project, "run.dir=run", "trainer.max_steps=1")
    assert "seed can't change" in rnowflow("resume", "run", "seed=3", status=2).err
    (project / "train.jsonl").write_text(jsonl([row("new")]))
    assert "has changed" in rnowflow("resume", "run", "trainer.max_steps=2", status=2).err
    RunFolder(tmp_path / "run").update_record(format_version=99)
    assert "newer release" in rnowflow("resume", "run", status=2).err
    assert json.loads((tmp_path / "run/run.json").read_text())["format_version"] == 99
