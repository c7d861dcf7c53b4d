"""A run's folder under kills, damage and full disks, and the spacing of its checkpoints."""

import asyncio
import errno
import itertools
import os
import shutil
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from rnowflow.errors import Refused
from rnowflow.runs import atomic
from rnowflow.runs.checkpoints import Progress
from rnowflow.runs.folder import RunFolder, ensure_vacant, is_run
from rnowflow.training import spacing

EPISODE = {"entry": 0, "sample": 0, "messages": [], "rewards": {}, "total": 1.0}
RECORD = {"id": "toy", "state": "stopped", "created": "2026-01-01T00:00:00+00:00", "project": "."}


class Killed(BaseException):
    pass


@pytest.fixture
def killed_at(monkeypatch):
    """From its nth change to the disk on, a block can make none, so no clean-up runs either."""

    @contextmanager
    def block(nth):
        changes = itertools.count()

        def killable(function):
            def call(*arguments, **options):
                if next(changes) >= nth:
                    raise Killed
                return function(*arguments, **options)

            return call

        with monkeypatch.context() as patch, suppress(Killed):
            for name in ("mkdir", "rename", "replace", "unlink", "rmdir", "utime"):
                patch.setattr(os, name, killable(getattr(os, name)))
            yield

    monkeypatch.setattr(atomic, "sync", lambda path: None)
    return block


def make_run(path, steps=0):
    async def write(folder):
        (folder / "weights").write_text("weights")

    run = RunFolder(path)
    with run.writing(), run.creating("seed: 0\n", **RECORD), atomic.folder(run.start_folder) as folder:
        (folder / "adapter").write_text("adapter")
    for step in range(1, steps + 1):
        run.append_step({"step": step, "loss": 1 / step}, [EPISODE])
        run.save_eval(step, {"pass@1": 0.5})
        asyncio.run(run.checkpoints.save(Progress(step, step), 0, write, permanent=True))
    return run


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder): file.read_bytes() for file in files if not file.name.endswith(".partial")}


def test_a_kill_while_the_folder_is_made_leaves_a_run_or_a_vacant_folder(tmp_path, killed_at):
    whole = contents(make_run(tmp_path / "whole").path)
    for nth in itertools.count():
        with killed_at(nth):
            make_run(path := tmp_path / f"{nth}")
        if not (made := is_run(path)):
            make_run(path)
        assert contents(path) == whole
        if made:
            break
    assert nth > 8


@pytest.mark.parametrize("names", [["config.yaml"], [".lock", "notes.txt"], [".lock", "checkpoints/step-000001"]])
def test_other_files_are_not_taken_for_a_half_made_run(names, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    with pytest.raises(Refused, match="not an empty folder"):
        ensure_vacant(tmp_path)


def test_a_kill_during_a_rollback_leaves_it_done_or_not_begun(tmp_path, killed_at):
    before = make_run(tmp_path / "before", steps=3).path
    after = RunFolder(Path(shutil.copytree(before, tmp_path / "after")))
    after.roll_back(1, "rolled-back/1", actions=["rollback"])
    assert (after.checkpoints.steps(), after.evaluated_steps(), len(after.metrics())) == ([1], [1], 1)
    assert [row["step"] for row in RunFolder(after.path / "rolled-back/1").metrics()] == [2, 3]

    outcomes = []
    for nth in itertools.count():
        run, ended = RunFolder(Path(shutil.copytree(before, tmp_path / f"{nth}"))), False
        with killed_at(nth):
            run.roll_back(1, "rolled-back/1", actions=["rollback"])
            ended = True
        outcomes.append("actions" in RunFolder.find(str(run.path)).record())
        assert contents(run.path) == contents(after.path if outcomes[-1] else before)
        if ended:
            break
    assert outcomes.count(False) > 0
    assert outcomes.count(True) > 10


@pytest.mark.parametrize(
    "line", [b'{"step": 2, "lo', b"\0\0\0", b"\xff", b"[2]", b"{}", b'{"step": 2, "loss": "x"}']
)
def test_a_damaged_line_is_named(line, tmp_path):
    run = make_run(tmp_path / "run", steps=1)
    for name in ("metrics.jsonl", "rollouts/step-000001.jsonl"):
        with (run.path / name).open("ab") as file:
            file.write(line + b"\n")
    for read, name in [(run.metrics, "metrics"), (run.last_metrics, "metrics"), (lambda: run.rollouts(1), "0001")]:
        with pytest.raises(Refused, match=rf"{name}\.jsonl:2: this file is damaged"):
            read()


def test_metrics_that_were_mended_in_an_editor_are_read(tmp_path):
    run = make_run(tmp_path / "run")
    (run.path / "metrics.jsonl").write_bytes(b'\xef\xbb\xbf{"step": 1}\r\n\r{"step": 2}')
    (run.path / "rollouts/step-000002 copy.jsonl").touch()
    assert (run.metrics(), run.last_metrics()) == ([{"step": 1}, {"step": 2}], {"step": 2})
    run.rewind(1)
    assert run.metrics() == [{"step": 1}]


@pytest.mark.slow
def test_no_damaged_file_of_a_run_gives_a_traceback_or_hides_the_other_runs(rnowflow, project, tmp_path):
    (project / "eval.jsonl").write_text((project / "train.jsonl").read_text().partition("\n")[0])
    rnowflow("run", "-d", project, "run.dir=run", "trainer.max_steps=1", "rollout.reward_workers=1")
    make_run(tmp_path / "sound", steps=1).add_to_index()
    readers = {
        "run.json": ["status", "run"],
        "config.yaml": ["resume", "run", "trainer.max_steps=2"],
        "metrics.jsonl": ["resume", "run", "trainer.max_steps=2"],
        "rollouts/step-000001.jsonl": ["report", "run", "-o", "report.html"],
        "evals/step-000001.json": ["download", "run"],
    }
    for name, command in readers.items():
        sound = (file := tmp_path / "run" / name).read_bytes()
        file.write_bytes(sound[:40] + b"\0\n")
        assert f"run/{name}" in rnowflow(*command, status=2).err
        assert "toy" in [run["id"] for run in rnowflow("status", "--json").json]
        file.write_bytes(sound)
    (tmp_path / "run/run.json").write_text('{"format_version": 1}')
    assert "run.json: this file is damaged: it has no 'state'" in rnowflow("status", "run", status=2).err


def test_a_full_disk_is_named(rnowflow, tmp_path, monkeypatch):
    run = make_run(tmp_path / "run")
    (run.path / "metrics.jsonl").unlink()
    (run.path / "metrics.jsonl").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left.*run/metrics\.jsonl"):
        run.append_step({"step": 1}, [])

    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("rnowflow.cli.app.dispatch", fill)
    assert f"{tmp_path} (TMPDIR) has " in rnowflow("check", status=1).err


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """Take steps of 10 s on a simulated clock, and return the time at which each save ended."""

    def run(cost, seconds, *, minutes=None, tuning="lora", parameters=0):
        now, saves = 0.0, []
        monkeypatch.setattr(spacing, "monotonic", lambda: now)
        monkeypatch.setattr(atomic, "sync", lambda path: None)
        family = SimpleNamespace(count_parameters=lambda base: parameters)
        estimate = partial(spacing.estimate_save_seconds, family, "base", tuning)
        schedule = spacing.CheckpointSpacing(minutes, make_run(tmp_path / "run"), estimate)
        while now < seconds:
            now += 10
            if schedule.is_due():
                with schedule.saving():
                    now += cost
                saves.append(now)
        return saves

    return run


def test_cheap_checkpoints_come_every_two_minutes(simulate):
    assert simulate(1, 400) == [121, 242, 363]


@pytest.mark.parametrize("cost", [20, 100, 180])
def test_dear_checkpoints_stay_under_5_percent_whenever_the_run_ends(cost, simulate):
    saves = simulate(cost, 40_000, tuning="full", parameters=8e9)
    assert len(saves) >= 5
    assert all(count * cost / now < 0.05 for count, now in enumerate(saves, 1))
    assert (len(saves) + 1) * cost / (saves[-1] + cost) < 0.05, "with the checkpoint at the end"


def test_checkpoint_minutes_is_obeyed_and_its_cost_is_told_once(simulate, caplog):
    assert simulate(30, 260, minutes=1) == [90, 180, 270]
    assert caplog.text.count("takes 30 s, which at trainer.checkpoint_minutes=1 is 33%") == 1
