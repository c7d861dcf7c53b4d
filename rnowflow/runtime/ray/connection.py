"""Starts a private Ray that only this machine can reach, or joins a cluster.

Import Ray only inside `connected`: Ray reads most of its environment variables when it is imported.
"""

import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from rnowflow.errors import Failed, Refused
from rnowflow.runtime.ray.layout import Hardware
from rnowflow.runtime.ray.watchdog import WorkerFailure
from rnowflow.utils import redaction
from rnowflow.utils.machine import Machine, cluster_address, this_machine, usable_cores
from rnowflow.utils.processes import tied

log = logging.getLogger(__name__)

_NO_TELEMETRY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_PRIVATE_MARKER = "RNOWFLOW_PRIVATE_RAY"
_MAX_TEMP_PATH = 24  # a socket's path has 107 bytes, and Ray takes most of them


@dataclass(frozen=True)
class Cluster:
    """The Ray cluster that this process is connected to."""

    address: str
    private: bool
    """Whether it was started for this command, and so will never grow."""

    def hardware(self) -> Hardware:
        import ray

        return Hardware([node["Resources"] for node in ray.nodes() if node["Alive"]])

    def gpu_machines(self, timeout: float) -> list[Machine]:
        """Return the nodes whose GPUs can be queried, as if no other run were using them.

        An autoscaling cluster that has no GPU node is asked to start one.
        """
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        task = ray.remote(num_cpus=0)(_idle_machine)
        nodes = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]}
        queries = [
            task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(count)
            for node, count in nodes.items()
            if count
        ]
        if not queries:
            log.info("Waiting for the cluster to start a node with a GPU.")
            queries = [task.options(num_gpus=1).remote(None)]
        answered, _ = ray.wait(queries, num_returns=len(queries), timeout=timeout)
        return [machine for machine in ray.get(answered) if machine.gpus]

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables with which a child process joins this cluster."""
        return {"RAY_ADDRESS": self.address} | ({_PRIVATE_MARKER: "1"} if self.private else {})


def _idle_machine(count: int | None) -> Machine:
    machine = this_machine(include_hidden=True)
    return replace(machine, gpus=[replace(gpu, taken=0) for gpu in machine.gpus[:count]])


@contextmanager
def connected(configured: str | None) -> Iterator[Cluster]:
    """Join the cluster at the configured or inherited address, or else start a private one for the block."""
    address, on_sigterm = cluster_address(configured), signal.getsignal(signal.SIGTERM)
    with _join(address) if address else _start_private() as cluster:
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's handler would exit without saving
        yield cluster


@contextmanager
def _start_private() -> Iterator[Cluster]:
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    temp = tempfile.gettempdir()
    folder = Path(tempfile.mkdtemp(prefix="ray", dir=temp if len(temp) + 12 <= _MAX_TEMP_PATH else "/tmp"))
    # With this file in its home folder, Ray assumes a launched cluster and queries no cloud metadata server.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    options = {
        "runtime_env": _with_real_home(),
        "include_dashboard": False,
        "num_cpus": usable_cores(os.cpu_count() or 1),
        "resources": {"TPU": 0},  # counting TPUs would query Google's metadata server
        "_temp_dir": str(folder),
    }
    with _environment(_NO_TELEMETRY | _ON_LOOPBACK | token):
        redaction.register({})
        import ray

        keeps_logs = False
        try:
            earlier = set(psutil.Process().children(recursive=True))
            with _environment({"HOME": str(folder)}), _ignoring_sighup():
                context = _init("local", options, folder)
            # Ray's agents would outlive a killed driver by a minute.
            with tied([child.pid for child in set(psutil.Process().children(recursive=True)) - earlier]):
                yield Cluster(context.address_info["gcs_address"], private=True)
        except WorkerFailure as failure:
            keeps_logs = True
            raise Failed(f"{failure}\nRay's logs are in {folder / 'session_latest' / 'logs'}") from failure
        finally:
            ray.shutdown()
            if not keeps_logs:
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _join(address: str) -> Iterator[Cluster]:
    private = _PRIVATE_MARKER in os.environ
    settings = _NO_TELEMETRY | (_ON_LOOPBACK if private else {})
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        settings["RAY_AUTH_MODE"] = "token"
    _check_reachable(address)
    with _environment(settings):
        import ray

        try:
            with tempfile.TemporaryDirectory() as empty:
                _init(address, {"runtime_env": _with_real_home()} if private else {}, empty)
        except Exception as error:
            fix = "check runtime.address and RAY_AUTH_TOKEN, and that Ray and Python have the same versions there"
            raise Refused(f"the Ray cluster at {address} can't be joined: {_first_line(error)}", fix) from error
        try:
            yield Cluster(address, private)
        finally:
            ray.shutdown()


def _check_reachable(address: str) -> None:
    """Refuse an address where nothing listens, which Ray itself would retry for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        if address != "auto":
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        fix = "give the HOST:PORT that `ray start --head` printed, or `auto` on one of the cluster's nodes"
        raise Refused(f"no Ray cluster answers at {address}: {error}", fix) from error


def _init(address: str, options: Mapping[str, Any], working_folder: str | Path) -> Any:
    """Call `ray.init` in an empty folder. Ray puts it on `sys.path`, where a project would shadow libraries."""
    import ray

    with warnings.catch_warnings(action="ignore", category=FutureWarning), chdir(working_folder):
        return ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, **options)


def _with_real_home() -> dict[str, Any]:
    return {"env_vars": {"HOME": str(Path.home())}}


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def _ignoring_sighup() -> Iterator[None]:
    """Make processes started in the block ignore SIGHUP, so that the driver can save when its terminal closes."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, previous)


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
