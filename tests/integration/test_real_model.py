"""Whole training runs on real pretrained models."""

import json
from statistics import fmean

import pytest

from tests.support.projects import metrics

pytestmark = pytest.mark.real_model


def test_smollm2_learns_the_demo(rnowflow, tmp_path):
    output = rnowflow("trainer.max_steps=16", "run.dir=run").out
    steps = metrics(tmp_path / "run")
    before, after = (json.loads(file.read_text())["pass@1"] for file in sorted((tmp_path / "run/evals").iterdir()))

    assert fmean(step["reward/mean"] for step in steps[-4:]) > steps[0]["reward/mean"] + 0.4
    assert before < 0.3
    assert after > 0.8
    assert max(step["logprob/max_gap"] for step in steps) < 1e-3
    assert "MLflow:" in output
    assert rnowflow("eval", "--model", "run", "-t", 0, "--json").json["pass@1"] == after


def test_a_base_model_with_its_own_tokenizer_and_no_template(rnowflow, tmp_path):
    overrides = "trainer.max_steps=2", "data.val_split=0.05", "rollout.temperature=0.5", "tracker=none"
    rnowflow("model=openai-community/gpt2", *overrides, "run.dir=run")
    assert max(step["logprob/max_gap"] for step in metrics(tmp_path / "run")) < 1e-3
