"""The project's checks. They run in the current environment, which `./test` sets up."""

import os
import sys
from pathlib import Path

import nox

VLLM_PYTHON = ".venv/vllm/bin/python"
_TWO_AT_ONCE = "-n", "2", "--dist", "loadfile"  # they spend much of their time waiting
_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # results are held to float32's tolerances, and timed on a CPU
os.environ["OMP_WAIT_POLICY"] = "passive"  # or tests that run side by side spin on each other's cores
nox.options.default_venv_backend = "none"
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@nox.session
def lint(session: nox.Session) -> None:
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    session.run("mypy")


@nox.session
def imports(session: nox.Session) -> None:
    session.run("lint-imports")


@nox.session
def tests(session: nox.Session) -> None:
    """Everything that needs no real model, no sandbox, no package index and no second rank."""
    _in_parallel(session, "not (real_model or docker or installs or cluster or vllm)")


@nox.session
def integration(session: nox.Session) -> None:
    """Real sandboxes, which are skipped where there are none, and installs from the package index."""
    _in_parallel(session, "(docker or installs) and not real_model")


@nox.session
def real_models(session: nox.Session) -> None:
    session.run("pytest", "-q", "-m", "real_model", *session.posargs)


@nox.session
def cluster(session: nox.Session) -> None:
    """Real Ray clusters and gloo ranks, in a network that leads nowhere."""
    session.run(
        "scripts/isolated",
        "pytest",
        "-q",
        "-m",
        "cluster and not (vllm or thorough)",
        *_TWO_AT_ONCE,
        *session.posargs,
        external=True,
    )


@nox.session
def vllm(session: nox.Session) -> None:
    """The engine's contract and a run on Ray, with a CPU build of vLLM in an environment of its own."""
    session.run("scripts/setup-vllm", external=True)
    session.run(
        "scripts/isolated",
        VLLM_PYTHON,
        "-m",
        "pytest",
        "-q",
        "-m",
        "vllm and not thorough",
        *_TWO_AT_ONCE,
        *session.posargs,
        external=True,
    )


@nox.session(default=False)
def thorough(session: nox.Session) -> None:
    """Run it after changing the Ray runtime, the Jobs client or the vLLM engine."""
    session.run("scripts/setup-vllm", external=True)
    for python, markers in ((sys.executable, "thorough and not vllm"), (VLLM_PYTHON, "thorough and vllm")):
        session.run(
            "scripts/isolated", python, "-m", "pytest", "-q", "-m", markers, *session.posargs, external=True
        )


@nox.session(default=False)
def gpu(session: nox.Session) -> None:
    """The only session that sees the machine's GPUs."""
    command = "scripts/isolated", "pytest", "-q", "-m", "gpu"
    session.run(*command, *session.posargs, env={"CUDA_VISIBLE_DEVICES": _GPUS}, external=True)


@nox.session(default=False)
def benchmarks(session: nox.Session) -> None:
    """Hours on two cores for all of them, so name some: ./test -s benchmarks -- short"""
    session.run("python", "-m", "benchmarks", *session.posargs)


def _in_parallel(session: nox.Session, markers: str) -> None:
    """Tiny models gain nothing from a second thread."""
    options = "-q", "-m", markers, "-n", "auto", "--maxprocesses", "8", "--dist", "worksteal"
    session.run("pytest", *options, *session.posargs, env={"OMP_NUM_THREADS": "1"})
