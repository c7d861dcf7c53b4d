"""What users stored with a release must open in every later one. Never edit the folders of `stored/`."""

import json
import shutil
from pathlib import Path

import pytest

from rnowflow.evaluation import saved
from rnowflow.runs.folder import FORMAT_VERSION, RunFolder
from tests.support.paths import ROOT
from tests.support.projects import metrics, rollouts

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_is_evaluated_and_resumed(version, rnowflow, tmp_path):
    """Two steps of PPO, and what the third step was when the run was stored."""
    shutil.copytree(STORED / f"format-{version}", tmp_path, dirs_exist_ok=True)
    before, expected = metrics(tmp_path / "run"), json.loads((tmp_path / "third-step.json").read_text())
    scored = json.loads((tmp_path / "run/evals/step-000002.json").read_text())
    assert (
        rnowflow("eval", "-m", "run", "-t", 0, "--json").json["samples"][0]["messages"]
        == scored["samples"][0]["messages"]
    )

    resumed = rnowflow("resume", "run", "trainer.max_steps=3")
    assert "Resuming after step 2" in resumed.err
    assert "0.0% before, 0.0% after" in resumed.out
    assert scored in [json.loads(file.read_text()) for file in Path("run").rglob("step-000002.json")]
    *kept, third = metrics(tmp_path / "run")
    assert kept == before
    assert {key: third[key] for key in expected} == pytest.approx(expected, rel=1e-2, abs=1e-4)
    assert len(rollouts(tmp_path / "run", 1)) == 8
    assert rnowflow("status", "--json").json[0]["state"] == "finished"


@pytest.mark.parametrize("version", range(1, saved.FORMAT_VERSION + 1))
def test_a_stored_eval_is_repeated_and_compared(version, rnowflow, tmp_path):
    shutil.copytree(STORED / f"format-{version}", tmp_path, dirs_exist_ok=True)
    again = rnowflow("eval", "--eval-id", "eval", "-m", "run", "--json").json
    measures = rnowflow("compare", "eval", again["id"], "--json").json["measures"]
    assert {name: difference["difference"] for name, difference in measures.items()} == dict.fromkeys(
        again["intervals"], 0
    )
    assert "pass@4" in measures


@pytest.fixture
def first_format(tmp_path):
    shutil.copytree(STORED / "format-1", tmp_path, dirs_exist_ok=True)
    shutil.copytree("eval", "home/evals/old")
    RunFolder.find("run").add_to_index()


def test_scores_without_provenance_open_in_every_command(first_format, rnowflow):
    assert "pass@1 0.000 at step 2" in rnowflow("status").out
    assert rnowflow("status", "run", "--json").json["held_out"]["value"] == 0
    assert [(row["value"], row["note"]) for row in rnowflow("evals", "--json").json] == [(0, "")]
    assert "score the same" in rnowflow("compare", "run@0", "run").out
    assert "did not record enough" in rnowflow("compare", "run", "old", status=2).err
    for name in ("run", "old"):
        assert "kept no episodes" in rnowflow("episodes", name, status=2).err
    rnowflow("download", "run", "-o", "adapter")
    assert "| | Before | After |" in Path("adapter/README.md").read_text()

    Path("run/run.log").write_text("Resuming after step 1.\n")  # the rewards may have been edited then
    assert "did not record enough" in rnowflow("compare", "run@0", "run", status=2).err


def test_scores_that_left_failed_episodes_out_say_so_and_are_not_compared(first_format, rnowflow):
    for file in map(Path, ("home/evals/old/eval.json", "run/evals/step-000002.json")):
        file.write_text(file.read_text().replace('"errors": 0', '"errors": 1'))
    rnowflow("download", "run", "-o", "adapter")
    card = Path("adapter/README.md").read_text()
    assert "Before" not in card
    for shown in (card, rnowflow("status").out, rnowflow("evals").out):
        assert "left out, failed ones too" in shown
    assert "left 1 failed episodes out" in rnowflow("compare", "run@0", "run", status=2).err
