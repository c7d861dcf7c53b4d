"""Which runtime and engine a config gets, and where Ray would put its workers. No Ray is started."""

import asyncio
import os
import random
import socket

import pytest

from rnowflow.api import Failed, Refused
from rnowflow.config.notices import Notices
from rnowflow.project.load import load_settings
from rnowflow.project.transfer import belongs_to_project
from rnowflow.runtime.choice import choose_runtime
from rnowflow.runtime.ray import files
from rnowflow.runtime.ray.layout import Hardware, plan
from rnowflow.runtime.ray.watchdog import Watchdog
from rnowflow.utils import progress
from rnowflow.utils.machine import interface_with
from rnowflow.utils.privacy import LOOPBACK_INTERFACE
from rnowflow_plugins.engines import vllm as vllm_engine
from tests.support.projects import CONFIG, write_project

DISTILL = "algo=distill", "teacher.path=a/b"


@pytest.fixture
def settings(tmp_path):
    project = write_project(tmp_path / "project")
    return lambda *overrides: load_settings(project, overrides)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Fakes GPUs by replacing nvidia-smi, and optionally an installed vLLM."""

    def equip(gpus, vllm=False):
        listed = "".join(f"GPU {index}: H100\\n" for index in range(gpus))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listed}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(vllm_engine, "find_spec", lambda _: vllm or None)

    return equip


@pytest.mark.parametrize(
    ("gpus", "vllm", "overrides", "engine", "runtime"),
    [
        (0, True, "", "torch", "local"),
        (1, False, "", "torch", "local"),
        (2, False, "", "torch", "ray"),
        (1, True, "algo=grpo model=qwen3-8b", "vllm", "ray"),
        (1, True, "model.tuning=qlora", "torch", "local"),
        (1, True, "algo=sft", "torch", "local"),
        (4, True, "runtime.device=cpu", "torch", "local"),
        (4, True, "runtime.device=cuda:1", "torch", "local"),
        (4, True, "runtime=local", "vllm", "local"),
        (0, False, "runtime.sampler.replicas=2", "torch", "ray"),
        (0, False, "runtime.learner.replicas=1 rollout.max_staleness=2", "torch", "local"),
        (0, True, "runtime.address=head:6379", "vllm", "ray"),
    ],
)
def test_what_is_chosen_by_default(gpus, vllm, overrides, engine, runtime, machine, settings):
    machine(gpus, vllm)
    chosen = settings(*overrides.split())
    assert (chosen.config.rollout.engine, choose_runtime(chosen)[0]) == (engine, runtime)


def test_hidden_gpus_do_not_count_and_rays_own_address_does(machine, settings, monkeypatch):
    machine(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    monkeypatch.setenv("RAY_ADDRESS", "http://head:8265")
    assert choose_runtime(settings())[0] == "local"
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    assert choose_runtime(settings()) == ("ray", "a cluster's address is given")


@pytest.mark.parametrize(
    ("overrides", "cap"),
    [
        ("", None),
        ("rollout=vllm", 2),
        ("model.dtype=bfloat16", 2),
        ("rollout.max_staleness=1", 2),
        ("rollout=vllm algorithm.mismatch_cap=5", 5),
        ("rollout=vllm ~algorithm.mismatch_cap", None),
    ],
)
def test_tokens_from_other_weights_or_arithmetic_are_corrected_unless_told_otherwise(overrides, cap, settings):
    assert settings(*overrides.split()).algorithm.mismatch_cap == cap


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("runtime=local runtime.learner.replicas=2", "runtime.learner.replicas needs Ray"),
        ("runtime=ray runtime.device=cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("runtime.address=http://head:8265", "rnowflow login"),
        ("runtime.sampler.replica=2", "did you mean 'replicas'"),
        ("runtime.learner.shared=true", "unknown key runtime.learner.shared"),
        ("runtime.rollouts.replicas=0", "runtime.rollouts.replicas can't be 0"),
        ("runtime.learner=2", "runtime.learner can't be 2"),
        ("rollout=vllm rollout.gpu_share=1.5", "at most 1"),
        ("rollout.tensor_parallel=2", "rollout=vllm"),
        ("algo=distill teacher.path=a/b teacher.engine=vllm", "add rollout=vllm"),
        (
            "algo=distill teacher.path=a/b rollout=vllm teacher.engine=vllm rollout.temperature=0.7",
            "temperature 1 only",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(overrides, message, settings):
    with pytest.raises(Refused, match=message):
        settings(*overrides.split())


def test_the_command_line_takes_a_clusters_project_back_to_this_process(tmp_path):
    for_ray = "runtime: {address: 'head:6379', learner: {replicas: 8}}\nteacher: {engine: vllm}\n"
    project = write_project(tmp_path / "large", config=CONFIG + for_ray)
    chosen = load_settings(project, ["runtime=local", "rollout=torch"])
    assert (chosen.config.runtime.learner.replicas, chosen.config.teacher.engine) == (None, None)
    assert chosen.notices.cautions == chosen.notices.ignored_in_training == []
    assert [notice.split()[0] for notice in chosen.notices.dropped] == [
        "runtime.address",
        "runtime.learner",
        "teacher.engine",
    ]


def test_workers_that_a_run_has_no_use_for_are_announced(settings):
    idle = ["runtime.teacher has no effect on training: grpo has no teacher."]
    assert settings("runtime.teacher.replicas=2").notices == Notices([], [], idle)


def devices(layout):
    """Return each replica's GPUs by role, numbered across the bundles."""
    offsets = [sum(bundle.get("GPU", 0) for bundle in layout.bundles[:end]) for end in range(len(layout.bundles))]
    return {
        role: [[offsets[slot.bundle] + gpu for gpu in slot.gpus] for slot in layout.slots_of(role)]
        for role in ("learner", "sampler", "teacher")
        if layout.slots_of(role)
    }


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        (1, [], {"learner": [[0]], "sampler": [[0]]}),
        (1, ["rollout.max_staleness=1"], {"learner": [[0]], "sampler": [[0]]}),
        (4, ["rollout.tensor_parallel=2"], {"learner": [[0], [1], [2], [3]], "sampler": [[0, 1], [2, 3]]}),
        (4, ["rollout.max_staleness=1"], {"learner": [[2], [3]], "sampler": [[0], [1]]}),
        (
            4,
            ["rollout.max_staleness=1", "runtime.learner.replicas=1"],
            {"learner": [[3]], "sampler": [[0], [1], [2]]},
        ),
        (8, ["runtime.gpus=2", "algo=sft"], {"learner": [[0], [1]]}),
        (
            3,
            [*DISTILL, "runtime.teacher.shared=false"],
            {"learner": [[1], [2]], "sampler": [[1], [2]], "teacher": [[0]]},
        ),
    ],
)
def test_gpus_are_shared_in_turn_or_divided(gpus, overrides, expected, settings):
    layout = plan(settings("rollout=vllm", *overrides), Hardware([{"CPU": 4}, {"CPU": 32, "GPU": gpus}]))
    found = devices(layout)
    assert {role: list(map(len, replicas)) for role, replicas in found.items()} == {
        role: list(map(len, replicas)) for role, replicas in expected.items()
    }

    def colocated(roles):
        return {(a, b) for a in roles for b in roles if any(set(x) & set(y) for x in roles[a] for y in roles[b])}

    assert colocated(found) == colocated(expected)
    assert layout.demand == {
        "GPU": len({gpu for role in expected.values() for replica in role for gpu in replica})
    }
    for replicas in found.values():
        assert len({gpu for replica in replicas for gpu in replica}) == sum(map(len, replicas))


def test_only_a_sampler_that_takes_turns_with_the_learner_may_sleep(settings):
    def sharing(gpus, *overrides):
        return (
            plan(settings("rollout=vllm", *overrides), Hardware([{"CPU": 8, "GPU": gpus}]))
            .slots_of("sampler")[0]
            .sharing
        )

    assert [sharing(1), sharing(1, "rollout.max_staleness=1"), sharing(2, "rollout.max_staleness=1")] == [
        "in_turn",
        "at_once",
        "alone",
    ]


@pytest.mark.parametrize(
    ("overrides", "threads"),
    [
        ("", [8, 8]),
        ("rollout.max_staleness=1", [4, 4]),
        ("runtime.learner.replicas=2 runtime.sampler.replicas=4", [4, 4, 2, 2, 2, 2]),
        ("runtime.sampler.cpus=2", [6, 2]),
    ],
)
def test_workers_that_compute_at_once_never_share_a_core(overrides, threads, settings):
    layout = plan(settings(*overrides.split()), Hardware([{"CPU": 8}]))
    assert [slot.threads for slot in layout.slots if slot.role != "rollouts"] == threads
    assert layout.demand == {"CPU": 8}


def test_samplers_that_cannot_share_the_learners_gpus_are_refused(settings):
    hardware = Hardware([{"CPU": 8, "GPU": 4}])
    with pytest.raises(Refused, match="multiple of 2"):
        plan(settings("rollout=vllm", "rollout.tensor_parallel=2", "runtime.learner.replicas=3"), hardware)
    with pytest.raises(Refused, match=r"runtime\.sampler\.shared=false"):
        plan(settings("runtime.sampler.replicas=5"), hardware)


def test_an_address_where_no_cluster_listens_is_refused(rnowflow, project):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        error = rnowflow("-d", project, f"runtime.address={address}", status=2).err
    assert f"no Ray cluster answers at {address}" in error


def test_a_folder_arrives_whole_without_its_runs_environments_and_secrets(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 100)
    rng, source = random.Random(0), tmp_path / "source"
    wanted = {"empty": b"", "a/b/large": rng.randbytes(1050), "a/exact": rng.randbytes(100), "tool.sh": b"#!"}
    left_behind = dict.fromkeys((".env", "runs/x/run.json", "runs/x/log", "env/pyvenv.cfg", ".git/HEAD"), b"x")
    for name, content in (wanted | left_behind).items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(content)
    (source / "tool.sh").chmod(0o755)
    (source / "a/loop").symlink_to(source)
    for chunk in files.chunks(source, belongs_to_project):
        contents = files.read(source, chunk)
        assert sum(map(len, contents)) <= 100
        files.write(copy := tmp_path / "copy", chunk, contents)
    assert {str(file.relative_to(copy)): file.read_bytes() for file in copy.rglob("*") if file.is_file()} == wanted
    assert os.access(copy / "tool.sh", os.X_OK)


def test_a_download_is_progress(tmp_path):
    before = progress.disk_traffic()
    (tmp_path / "weights.incomplete").write_bytes(bytes(2**25))
    assert progress.disk_traffic() > before


def test_gloo_gets_the_interface_that_has_the_nodes_address():
    assert interface_with("127.0.0.1") == LOOPBACK_INTERFACE
    assert interface_with("127.0.1.1") is None


def test_slow_work_that_gets_somewhere_is_no_stall():
    async def scenario():
        watchdog = Watchdog(stall_minutes=0.3 / 60)
        watching = asyncio.create_task(watchdog.watch())

        async def work(pieces):
            with watchdog.waiting_for("the trainer is waiting for sampler 3 to finish"):
                for _ in range(pieces):
                    await asyncio.sleep(0.05)
                    watchdog.record_progress()
                await asyncio.sleep(0 if pieces else 60)

        await watchdog.guard(work(12))
        with pytest.raises(Failed, match=r"stalled.*\n  the trainer is waiting for sampler 3 to finish"):
            await watchdog.guard(work(0))
        watching.cancel()

    asyncio.run(scenario())
