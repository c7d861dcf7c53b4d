"""Runs on a cluster of two nodes that share no disk, while their workers die."""

import json
import os
import signal
import subprocess
import time
import zipfile

import pytest

from tests.cluster.test_ray import assert_same_run
from tests.support.clusters import actors, kill_family, needs_isolation
from tests.support.projects import REWARDS, metrics, row, wait_until, write_project
from tests.support.tiny import make_model, make_tokenizer

pytestmark = [pytest.mark.cluster, needs_isolation]

# This reward needs the project's package, file and secret, and holds the run at the row that the gate names.
GATED = REWARDS.replace(
    "    return",
    """    import os, pathlib, time, shipped
    assert open("notes/key.txt").read() == os.environ["SOME_KEY"] == shipped.KEY
    gate = pathlib.Path(args.metadata["gate"])
    while gate.exists() and args.metadata["index"] >= int(gate.read_text() or 0):
        gate.with_name(f"reached-{args.metadata['index']}").touch()
        time.sleep(0.05)
    return""",
)
ROLES = ("learner", "sampler", "teacher", "rollouts")


def write_wheel(folder):
    with zipfile.ZipFile(folder / "shipped-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("shipped.py", "KEY = 'the-value'")
        wheel.writestr("shipped-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: shipped\nVersion: 1\n")
        wheel.writestr(
            "shipped-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("shipped-1.dist-info/RECORD", "")
    (folder / "requirements.txt").write_text("./shipped-1-py3-none-any.whl\n")


@pytest.fixture
def gate(tmp_path_factory):
    """A file that holds the run at a row. It is outside the folder that the second node can't see."""
    return tmp_path_factory.mktemp("gate") / "gate"


@pytest.fixture
def project(tmp_path, gate):
    for name, scale in (("student", 0.15), ("teacher", 0.1)):
        make_model(initializer_range=scale).save_pretrained(tmp_path / name)
        make_tokenizer().save_pretrained(tmp_path / name)
    rows = [row(f"question {index}", metadata={"index": index, "gate": str(gate)}) for index in range(24)]
    folder = write_project(
        tmp_path / "project", tmp_path / "student", rows=rows, rewards=GATED, files={".env": "SOME_KEY=the-value"}
    )
    (folder / "notes").mkdir()
    (folder / "notes/key.txt").write_text("the-value")
    write_wheel(folder)
    return folder


@pytest.fixture
def join(cluster, spawn, gate, project):
    def start(*overrides):
        gate.write_text("2")
        environment = os.environ | {"RAY_AUTH_TOKEN": cluster.token}
        return spawn(
            "-d", project, "data.shuffle=false", f"runtime.address={cluster.address}", *overrides, env=environment
        )

    return start


def hold_at(step, gate, run):
    """Let the run go on until it is scoring this step."""
    gate.write_text(str(first_row := 2 * (step - 1)))
    wait_until(lambda: gate.with_name(f"reached-{first_row}").exists() or run.poll() is not None, 180)
    assert run.poll() is None, run.stdout.read()


@pytest.mark.parametrize("loses_node", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_every_step_is_taken_once_though_each_kind_of_worker_dies_and_then_their_node(
    loses_node, cluster, join, gate, project, rnowflow, tmp_path
):
    settings = "algo=distill", "teacher.path=teacher", "trainer.learning_rate=1e-4", "trainer.save_step=4"
    rnowflow("-d", project, *settings, "data.shuffle=false", "run.dir=unbroken")

    # The head is taken at first, so that every worker starts on the node that sees none of the files.
    claim = "ray.get(ray.util.placement_group([{'slot': 8}]).ready()); print(flush=True); input()"
    blocker = cluster.python(claim, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    blocker.stdout.readline()
    node = cluster.start_node({"TPU": 0, "slot": 8}, hidden=tmp_path)
    slots = [f"runtime.{role}.resources={{slot:1}}" for role in ROLES]
    run = join(*settings, *slots, "runtime.learner.replicas=2", "run.dir=run")

    hold_at(2, gate, run)
    blocker.communicate("\n")
    for step, kind in ((2, "RolloutWorker"), (3, "Sampler"), (5, "Teacher"), (7, "Learner")):
        hold_at(step, gate, run)
        victim = actors([node], kind)[-1]
        victim.suspend()  # so that it dies in the middle of its work
        gate.write_text(str(2 * step + 2))
        time.sleep(1)
        victim.kill()
    hold_at(11, gate, run)
    if loses_node:
        kill_family(node)
    gate.unlink()

    output = run.communicate(timeout=300)[0]
    if not loses_node:
        kill_family(node)
    assert run.returncode == 0, output
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert [step["step"] for step in metrics(tmp_path / "run")] == list(range(1, 13))
    assert ["Resuming after step 4" in output, "Resuming after step 8" in output] == [True, loses_node], output
    replaced = [
        name.rpartition(" ")[0] for name in json.loads((tmp_path / "run/run.json").read_text())["replaced"]
    ]
    assert replaced[:4] == ["rollout worker", "sampler", "teacher", "learner"]
    assert sorted(replaced[4:]) == sorted(replaced[:4] if loses_node else [])
    adapter = json.loads((tmp_path / "run/model/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == str(tmp_path / "student")
    assert "the-value" not in output


@pytest.mark.thorough
def test_a_stall_ends_the_run_with_who_was_waiting_for_what_and_its_steps_saved(cluster, join, gate, tmp_path):
    run = join("run.dir=run", "runtime.stall_minutes=0.2")
    hold_at(2, gate, run)
    (sampler,) = actors(cluster.nodes, "Sampler")
    sampler.suspend()
    gate.unlink()
    output = run.communicate(timeout=120)[0]
    assert run.returncode == 1
    assert "sampler 0 has not answered" in output
    assert "the trainer is waiting for sampler 0 to load the weights of step 2" in output
    assert (tmp_path / "run/checkpoints/step-000002").is_dir()
    wait_until(lambda: not actors(cluster.nodes, "Sampler"))


@pytest.mark.thorough
def test_a_run_over_both_nodes_that_gives_up_resumes_on_one_rank_and_ctrl_c_saves_it(
    cluster, join, gate, spawn, tmp_path
):
    node = cluster.start_node({"TPU": 0, "far": 1}, hidden=tmp_path)
    one_rank_per_node = "runtime.learner.replicas=2", "runtime.learner.cpus=2", "runtime.sampler.shared=true"
    run = join("run.dir=run", "runtime.max_restarts=0", "rollout.max_staleness=1", *one_rank_per_node)
    hold_at(4, gate, run)
    assert len(actors([node], "Learner")) == 1
    wait_until(lambda: len(metrics(tmp_path / "run")) == 3)
    actors(cluster.nodes, "RolloutWorker")[0].kill()
    output = run.communicate(timeout=60)[0]
    assert (run.returncode, "Rollout worker 0 was lost" in output) == (1, True), output

    kill_family(node)
    run = spawn("resume", "run", "runtime.learner.replicas=1", env=os.environ | {"RAY_AUTH_TOKEN": cluster.token})
    hold_at(7, gate, run)
    wait_until(lambda: len(metrics(tmp_path / "run")) == 6)
    run.send_signal(signal.SIGINT)
    output = run.communicate(timeout=60)[0]
    assert ("Resuming after step 3" in output, "saved after step 6" in output, run.returncode) == (
        True,
        True,
        130,
    ), output


def test_each_worker_sees_the_gpus_of_its_slot(cluster, tmp_path, tmp_path_factory, monkeypatch):
    """GPUs are only numbers to Ray, so none need exist. The planner reads their memory on their node."""
    program = tmp_path_factory.mktemp("bin") / "nvidia-smi"
    program.write_text("#!/bin/sh\nfor i in 0 1 2 3 4 5; do echo $i, GPU-$i, 81920, 500, 9.0; done\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    node = cluster.start_node({"TPU": 0}, hidden=tmp_path, gpus=5)
    write_project(tmp_path / "plain")
    script = """
import asyncio, json, os, pathlib
from rnowflow.runtime.ray import actor_manager, connection, layout
from rnowflow.project.load import load_project

overrides = "rollout=vllm rollout.tensor_parallel=2 algo=distill teacher.path=a/b runtime.teacher.shared=false"
project, joined = load_project(pathlib.Path("plain").resolve(), overrides.split()), connection.Cluster("", False)

async def main():
    seen = {"memory": [[(gpu.memory >> 30, gpu.taken) for gpu in node.gpus] for node in joined.gpu_machines(60)]}
    planned = layout.plan(project.settings, joined.hardware())
    manager = actor_manager.ActorManager(joined, planned, project.settings.config.runtime, {})
    starting = [manager.prepare(slot, manager.spawn(slot)) for slot in planned.slots[:-1]]
    for actor in await asyncio.gather(*starting):
        seen[str(actor.slot)] = await actor.handle.run.remote(os.getenv, "CUDA_VISIBLE_DEVICES")
    print(json.dumps(seen))

asyncio.run(main())
"""
    seen = json.loads(cluster.python(script, stdout=subprocess.PIPE).communicate(timeout=120)[0])
    kill_family(node)
    assert seen["memory"] == [[[80, 0]] * 5]
    learners = [seen[f"learner {rank}"] for rank in range(4)]
    assert sorted([*learners, seen["teacher 0"]]) == list("01234")
    assert [seen["sampler 0"], seen["sampler 1"]] == [",".join(learners[:2]), ",".join(learners[2:])]


def test_a_wrong_token_is_refused(cluster, spawn, tmp_path, tiny_model):
    address = cluster.address
    project = write_project(tmp_path / "plain", tiny_model)
    run = spawn("-d", project, f"runtime.address={address}", env=os.environ | {"RAY_AUTH_TOKEN": "not-the-token"})
    output = run.communicate(timeout=120)[0]
    assert (run.returncode, address in output, "Traceback" in output) == (2, True, False), output
