"""Starts a Ray that only this machine can reach, or joins a cluster.

Import Ray only inside `connected`: it reads most of these variables as it is imported.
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
from rnowflow.runtime.ray.watchdog import Breakdown
from rnowflow.utils import redaction
from rnowflow.utils.machine import Machine, cluster_address, this_machine, usable_cores
from rnowflow.utils.processes import tied

log = logging.getLogger(__name__)

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_OUR_OWN = "RNOWFLOW_PRIVATE_RAY"
_LONGEST_TEMP = 24  # a socket's path has 107 bytes, and Ray takes most of them


@dataclass(frozen=True)
class Cluster:
    address: str
    private: bool
    """It was started for this command, so it will never have more than it has now."""

    def hardware(self) -> Hardware:
        import ray

        return Hardware([node["Resources"] for node in ray.nodes() if node["Alive"]])

    def gpu_machines(self, patience: float) -> list[Machine]:
        """The nodes whose GPUs can be read, as they would be without the runs that are on them now.

        A cluster that starts its GPU nodes on demand is asked for one.
        """
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        task = ray.remote(num_cpus=0)(_idle_machine)
        nodes = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]}
        asked = [
            task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(count)
            for node, count in nodes.items()
            if count
        ]
        if not asked:
            log.info("Waiting for the cluster to start a node with a GPU.")
            asked = [task.options(num_gpus=1).remote(None)]
        answered, _ = ray.wait(asked, num_returns=len(asked), timeout=patience)
        return [machine for machine in ray.get(answered) if machine.gpus]

    @property
    def environment(self) -> dict[str, str]:
        """With which a child process joins it."""
        return {"RAY_ADDRESS": self.address} | ({_OUR_OWN: "1"} if self.private else {})


def _idle_machine(count: int | None) -> Machine:
    machine = this_machine(hidden_too=True)
    return replace(machine, gpus=[replace(gpu, taken=0) for gpu in machine.gpus[:count]])


@contextmanager
def connected(configured: str | None) -> Iterator[Cluster]:
    address, on_sigterm = cluster_address(configured), signal.getsignal(signal.SIGTERM)
    with _joined(address) if address else _started() as cluster:
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own exits at once
        yield cluster


@contextmanager
def _started() -> Iterator[Cluster]:
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    usual = tempfile.gettempdir()
    folder = Path(tempfile.mkdtemp(prefix="ray", dir=usual if len(usual) + 12 <= _LONGEST_TEMP else "/tmp"))
    # Finding this file in its home, Ray takes itself for a launched cluster and asks no cloud about the machine.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    options = {
        "runtime_env": _with_real_home(),
        "include_dashboard": False,
        "num_cpus": usable_cores(os.cpu_count() or 1),
        "resources": {"TPU": 0},  # counting them asks Google's metadata server
        "_temp_dir": str(folder),
    }
    with _environment(_QUIET | _ON_LOOPBACK | token):
        redaction.register({})
        import ray

        keeps_logs = False
        try:
            earlier = set(psutil.Process().children(recursive=True))
            with _environment({"HOME": str(folder)}), _surviving_hangups():
                context = _init("local", options, folder)
            # Ray's agents would outlive a killed driver by a minute.
            with tied([one.pid for one in set(psutil.Process().children(recursive=True)) - earlier]):
                yield Cluster(context.address_info["gcs_address"], private=True)
        except Breakdown as failure:
            keeps_logs = True
            raise Failed(f"{failure}\nRay's logs are in {folder / 'session_latest' / 'logs'}") from failure
        finally:
            ray.shutdown()
            if not keeps_logs:
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _joined(address: str) -> Iterator[Cluster]:
    private = _OUR_OWN in os.environ
    settings = _QUIET | (_ON_LOOPBACK if private else {})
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
    """Ray itself would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        if address != "auto":
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        fix = "give the HOST:PORT that `ray start --head` printed, or `auto` on one of the cluster's nodes"
        raise Refused(f"no Ray cluster answers at {address}: {error}", fix) from error


def _init(address: str, options: Mapping[str, Any], inside: str | Path) -> Any:
    """Ray puts the working folder first on its workers' path, where a project's files would hide libraries."""
    import ray

    with warnings.catch_warnings(action="ignore", category=FutureWarning), chdir(inside):
        return ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, **options)


def _with_real_home() -> dict[str, Any]:
    return {"env_vars": {"HOME": str(Path.home())}}


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def _surviving_hangups() -> Iterator[None]:
    """Processes started in the block ignore SIGHUP, so the driver can still save when its terminal closes."""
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
