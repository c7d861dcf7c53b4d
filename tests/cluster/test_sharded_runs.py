"""Full tuning on two nodes that share no disk."""

import os
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import write_checkpoint
from tests.support.clusters import needs_isolation
from tests.support.projects import write_project

pytestmark = [pytest.mark.cluster, pytest.mark.thorough, needs_isolation]


def test_each_node_sends_its_part_of_a_checkpoint_which_resumes_scores_and_downloads(
    cluster, spawn, rnowflow, tmp_path
):
    write_checkpoint(tmp_path / "base", "gpt_oss")
    project = write_project(tmp_path / "project", tmp_path / "base")
    cluster.start_node({"TPU": 0, "far": 1}, hidden=tmp_path)
    one_rank_per_node = "runtime.learner.replicas=2", "runtime.learner.cpus=2", "runtime.sampler.shared=true"

    def finish(*arguments):
        run = spawn(*arguments, env=os.environ | {"RAY_AUTH_TOKEN": cluster.token})
        output = run.communicate(timeout=400)[0]
        assert run.returncode == 0, output
        return output

    def weights(folder):
        return AutoModelForCausalLM.from_pretrained(tmp_path / folder).state_dict()

    settings = "model.tuning=full", "trainer.max_steps=2", "trainer.save_step=1", "trainer.learning_rate=1e-4"
    finish("-d", project, *settings, *one_rank_per_node, f"runtime.address={cluster.address}", "run.dir=run")
    first = tmp_path / "run/checkpoints/step-000001"
    assert len(list(first.glob("optimizer-*-of-00002.pt"))) == 2
    trained = weights("run/model")
    assert not torch.equal(trained["lm_head.weight"], weights(first)["lm_head.weight"])

    assert rnowflow("eval", "-d", project, "-m", "run", "--json").json["entries"] == 5
    rnowflow("download", "run", "-o", "downloaded")
    torch.testing.assert_close(weights("downloaded"), trained, atol=0, rtol=0)

    shutil.rmtree(tmp_path / "run/checkpoints/step-000002")
    assert "Resuming after step 1" in finish("resume", "run", "trainer.max_steps=3")
    torch.testing.assert_close(weights("run/checkpoints/step-000002"), trained, atol=1e-5, rtol=0)
