import gc
import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="", HF_HUB_DISABLE_TELEMETRY="1")

from rnowflow import cli
from rnowflow.utils import redaction
from tests.support.agents import play  # noqa: F401
from tests.support.clusters import cluster  # noqa: F401
from tests.support.projects import write_project
from tests.support.sandboxes import browser_settings, bubblewrap, docker_image  # noqa: F401

gc.set_threshold(50_000)  # as the command does


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own rnowflow folder, working folder, environment and secrets."""
    saved = dict(os.environ)
    os.environ["RNOWFLOW_HOME"] = str(tmp_path / "home")
    for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
        os.environ.pop(name, None)
    monkeypatch.setattr(redaction, "_names_by_value", {})
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.clear()
    os.environ.update(saved)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny import make_model, make_tokenizer

    folder = tmp_path_factory.mktemp("model")
    make_model().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def project(tmp_path, tiny_model):
    return write_project(tmp_path / "project", tiny_model)


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def rnowflow(capfd):
    """Runs a command line in this process, which spares importing torch again."""

    def run(*arguments, status=0):
        capfd.readouterr()
        result = Result(cli.run([str(argument) for argument in arguments]), *capfd.readouterr())
        assert result.status == status, result.err
        assert status != 2 or "Traceback" not in result.err
        return result

    return run


@pytest.fixture
def spawn():
    """Starts a command line in a process of its own."""
    started = []

    def start(*arguments, **options):
        command = [sys.executable, "-m", "rnowflow", *map(str, arguments)]
        started.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()
