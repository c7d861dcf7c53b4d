"""A real Ray cluster of two nodes on this host, on loopback and with a token."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from tests.support.projects import is_running, wait_until

needs_isolation = pytest.mark.skipif(
    "RNOWFLOW_ISOLATED" not in os.environ, reason="run it through scripts/isolated"
)

FAST_HEALTH_CHECKS = (
    '{"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 3}'
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def family(process):
    """Return a process and its descendants."""
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


def kill_family(process):
    members = family(process)
    for member in members:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    wait_until(lambda: not any(is_running(member.pid) for member in members))


def actors(roots, kind):
    """Return the processes of one kind of actor among the descendants of `roots`."""
    found = []
    for process in (member for root in roots for member in family(root)):
        with suppress(psutil.Error):
            if (
                process.status() != psutil.STATUS_ZOMBIE
                and process.cmdline()[:1]
                and process.cmdline()[0].partition(".")[0] == f"ray::{kind}"
            ):
                found.append(process)
    return found


@dataclass
class Cluster:
    """The nodes of a test cluster, each started by `ray start`."""

    folder: Path = field(default_factory=lambda: Path(tempfile.mkdtemp(prefix="ray", dir="/tmp")))
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    port: int = field(default_factory=free_port)
    jobs_port: int = field(default_factory=free_port)
    nodes: list = field(default_factory=list)

    @property
    def address(self):
        return f"127.0.0.2:{self.port}"

    @property
    def environment(self):
        return {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            # Without it Ray takes no second node. With it, Ray swaps 127.0.0.1 for the outside address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
        }

    def start_head(self, resources):
        options = f"--port={self.port}", f"--temp-dir={self.folder}", f"--system-config={FAST_HEALTH_CHECKS}"
        dashboard = "--include-dashboard=true", "--dashboard-host=127.0.0.1", f"--dashboard-port={self.jobs_port}"
        return self._start([], resources, "--head", "--disable-usage-stats", *options, *dashboard)

    def start_node(self, resources, hidden, gpus=0):
        """Start a further node, to which the folder `hidden` looks empty."""
        hiding = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none "$0"; exec "$@"', str(hidden)]
        devices = ["env", f"CUDA_VISIBLE_DEVICES={','.join(map(str, range(gpus)))}"]
        return self._start([*devices, *hiding], resources, f"--address={self.address}", f"--num-gpus={gpus}")

    def python(self, script, **options):
        """Run a script in a driver that has joined the cluster."""
        command = [sys.executable, "-c", f"import ray; ray.init({self.address!r}, log_to_driver=False)\n{script}"]
        return subprocess.Popen(command, env=os.environ | self.environment, text=True, **options)

    def close(self):
        for node in self.nodes:
            kill_family(node)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self, prefix, resources, *options):
        (home := self.folder / f"home-{len(self.nodes)}").mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        command = [
            sys.executable,
            "-m",
            "ray.scripts.scripts",
            "start",
            "--block",
            f"--node-ip-address=127.0.0.{2 + len(self.nodes)}",
        ]
        sizes = "--num-cpus=2", "--object-store-memory=200000000", f"--resources={resources}".replace("'", '"')
        ports = f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"
        variables = {
            "HOME": str(home),
            "RNOWFLOW_HOME": str(home / "rnowflow"),
            "TMPDIR": str(home),
            "PYTHONUNBUFFERED": "1",
        }
        with (log := home / "output").open("w") as output:
            node = subprocess.Popen(
                [*prefix, *command, *sizes, *ports, *options],
                env=os.environ | self.environment | variables,
                cwd=home,
                stdout=output,
                stderr=output,
            )
        self.nodes.append(node)
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node


@pytest.fixture(scope="session")
def cluster():
    """A cluster with only its head. Tests add the second node."""
    if "RNOWFLOW_ISOLATED" not in os.environ:
        pytest.skip("run it through scripts/isolated")
    started = Cluster()
    try:
        started.start_head({"TPU": 0, "slot": 8})
        yield started
    finally:
        started.close()
