"""`python -m benchmarks.gpu_check`, rehearsed on the CPU so that a GPU's minutes are not lost to a mistake."""

import json
import subprocess
import sys
import time

import pytest

from tests.support.paths import ROOT
from tests.support.projects import is_running, wait_until

COMMAND = [sys.executable, "-m", "benchmarks.gpu_check"]
REPORTING = "from benchmarks.gpu_check.job import Job\njob = Job.from_command_line()\n"


def results(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_rehearsal_runs_every_part_in_order(tmp_path):
    process = subprocess.run([*COMMAND, "--rehearse", "--out", tmp_path], cwd=ROOT, capture_output=True, text=True)
    logs = "\n".join(file.read_text()[-3000:] for file in tmp_path.glob("*.log"))
    assert process.returncode == 0, process.stdout + process.stderr + logs
    reports = results(tmp_path)
    assert process.stdout == (tmp_path / "results.jsonl").read_text()
    outcomes = [(result["part"], result["outcome"]) for result in reports if "outcome" in result]
    assert outcomes == [(part, "passed") for part in ("learning", "memory", "speed", "trl", "tests")]

    (learned,) = (result for result in reports if "after" in result)
    assert learned["before"] + 0.4 < learned["after"]
    assert [result["figure"] for result in reports if "figure" in result] == ["weights", "optimizer"]
    (rnowflow_result,) = (result for result in reports if "update" in result)
    trl_results = [result for result in reports if "sampling" in result]
    assert [result.get("error") for result in trl_results] == [None, None]
    assert [result["tokens"] for result in trl_results] == pytest.approx([rnowflow_result["tokens"]] * 2, rel=0.02)
    assert trl_results[-1]["speed_up"] == pytest.approx(
        min(result["step"] for result in trl_results) / rnowflow_result["step"], rel=0.01
    )
    assert " skipped" in (tmp_path / "tests.log").read_text()


@pytest.mark.slow
def test_a_part_that_fails_or_hangs_keeps_its_results_and_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    from benchmarks.gpu_check.__main__ import Part, run_parts

    bodies = {
        "crashing": "import os; job.report(early=1); os._exit(3)",
        "hanging": "from subprocess import Popen; c = Popen(['sleep', '600']); job.report(child=c.pid); c.wait()",
        "sound": "job.report(late=1)",
    }
    for name, body in bodies.items():
        (tmp_path / f"{name}.py").write_text(REPORTING + body)
    parts = [Part("crashing", "crashing", 20), Part("hanging", "hanging", 1), Part("sound", "sound", 20)]

    started = time.monotonic()
    assert not run_parts(parts, tmp_path / "out", 42, rehearsal=True)
    assert time.monotonic() - started < 42
    early, crashed, child, hung, late, passed = results(tmp_path / "out")
    assert (early["early"], late["late"]) == (1, 1)
    assert [result["outcome"] for result in (crashed, hung, passed)] == ["failed", "out of time", "passed"]
    wait_until(lambda: not is_running(child["child"]))

    assert run_parts([Part("filler", "hanging", 0, must_finish=False)], tmp_path / "out", 0.1, rehearsal=True)
    assert results(tmp_path / "out")[0] == early


def test_without_a_gpu_it_stops_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    process = subprocess.run([*COMMAND, "--out", tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert (process.returncode, "add --rehearse" in process.stderr) == (2, True)
