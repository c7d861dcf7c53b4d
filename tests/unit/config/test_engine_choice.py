"""A third-party engine is chosen, and serves a teacher, by what it declares."""

from dataclasses import dataclass
from typing import ClassVar

import pytest

from rnowflow.api import Refused, StandaloneEngine
from rnowflow.config import engines
from rnowflow.project.load import load_settings
from rnowflow.registry import Offer, registry
from rnowflow_plugins.engines import vllm
from tests.support.projects import CONFIG, write_project

DISTILL = "algo=distill", "teacher.path=a/b"


@dataclass(frozen=True, kw_only=True)
class Plain(StandaloneEngine):
    def launch(self, model):
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Fast(Plain):
    gpu_priority: ClassVar[int] = 20
    can_score: ClassVar[bool] = True


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Loads settings on a machine with one GPU, vLLM and the two engines above."""
    for name, engine in {"plain": Plain, "fast": Fast}.items():
        monkeypatch.setitem(registry().offers["engine"], name, Offer(engine, "team", "team"))
    monkeypatch.setattr(engines, "visible_gpus", lambda: 1)
    monkeypatch.setattr(vllm, "find_spec", lambda _: True)
    return lambda *overrides, extra="": load_settings(write_project(tmp_path, config=CONFIG + extra), overrides)


def test_the_installed_engine_with_the_highest_priority_samples_on_gpus(settings, monkeypatch):
    def refuse():
        raise Refused("fast is not installed", "pip install fast")

    assert isinstance(settings().engine, Fast)
    assert settings("runtime.device=cpu").config.rollout.engine == "torch"
    monkeypatch.setattr(Fast, "check_installed", refuse)
    assert (settings().config.rollout.engine, settings().notices.cautions) == ("vllm", [])
    monkeypatch.setattr(vllm, "find_spec", lambda _: None)
    notice = "The torch engine samples, since fast is not installed: pip install fast."
    assert (settings().config.rollout.engine, settings().notices.cautions) == ("torch", [notice])


@pytest.mark.parametrize(
    ("overrides", "colocated", "alone"),
    [
        ("", None, Fast),
        ("teacher.engine=fast", Fast, Fast),
        ("teacher.tensor_parallel=2", Fast, Fast),
        ("teacher.engine=torch", None, None),
        ("rollout.temperature=0.7", None, None),
        ("rollout=plain", None, None),
    ],
)
def test_an_engine_that_can_score_serves_the_teacher(overrides, colocated, alone, settings):
    chosen = settings(*DISTILL, *overrides.split())
    found = [chosen.teacher_engine(alone=is_alone) for is_alone in (False, True)]
    assert [engine and type(engine) for engine in found] == [colocated, alone]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("teacher.engine=fats", "not installed\n  fix: did you mean 'fast'"),
        ("rollout=plain teacher.engine=plain", "can't score a teacher's tokens"),
        ("teacher.engine=vllm", "add rollout=vllm teacher.engine=vllm"),
        ("rollout=plain teacher.tensor_parallel=2", "add rollout=fast teacher.engine=fast"),
        ("teacher.engine=torch teacher.tensor_parallel=2", "teacher.tensor_parallel needs"),
    ],
)
def test_a_teacher_that_no_engine_would_serve_is_refused(overrides, message, settings):
    with pytest.raises(Refused, match=message):
        settings(*DISTILL, *overrides.split())


@pytest.mark.parametrize(
    ("engine", "dropped"),
    [
        ("vllm", []),
        ("fast", ["teacher.engine"]),
        ("plain", ["teacher.engine", "teacher.tensor_parallel"]),
        ("torch", ["teacher.engine", "teacher.tensor_parallel", "runtime.offload"]),
    ],
)
def test_another_engine_drops_only_the_keys_that_it_cannot_honour(engine, dropped, settings):
    extra = "teacher: {engine: vllm, tensor_parallel: 2}\nruntime: {offload: true}\n"
    notices = settings(*DISTILL, f"rollout={engine}", extra=extra).notices.dropped
    assert [notice.split()[0] for notice in notices] == dropped
