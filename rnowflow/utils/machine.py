"""What this machine has, found out without importing torch or Ray."""

import ipaddress
import math
import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Gpu:
    """One NVIDIA GPU. Sizes are in bytes."""

    memory: int
    taken: int
    bfloat16: bool


@dataclass(frozen=True)
class Machine:
    """A machine's RAM in bytes, and its GPUs."""

    memory: int
    gpus: list[Gpu]


def this_machine(*, hidden_too: bool = False) -> Machine:
    """Its GPUs are in the order of CUDA_VISIBLE_DEVICES. One that reports no memory of its own is left out."""
    query = "--query-gpu=index,uuid,memory.total,memory.used,compute_cap", "--format=csv,noheader,nounits"
    gpus = {}
    for line in _nvidia_smi(*query):
        with suppress(ValueError):
            index, uuid, total, used, capability = map(str.strip, line.split(","))
            gpus[index, uuid] = Gpu(int(total) * 2**20, int(used) * 2**20, float(capability) >= 8)
    if hidden_too or (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return Machine(host_memory(), list(gpus.values()))
    visible = [
        gpu
        for name in map(str.strip, chosen.split(","))
        for (index, uuid), gpu in gpus.items()
        if name == index or (name.startswith("GPU-") and uuid.startswith(name))
    ]
    return Machine(host_memory(), visible)


def host_memory() -> int:
    """The machine's RAM, lowered to this process's limit."""
    total: int = psutil.virtual_memory().total
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int((CGROUP / limit).read_text()))
    return total


def usable_cores(most: int) -> int:
    """At most `most`, lowered to this process's share of the machine."""
    if hasattr(os, "sched_getaffinity"):
        most = min(most, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = map(int, (CGROUP / "cpu.max").read_text().split())
        most = min(most, math.ceil(quota / period))
    return most


def visible_gpus() -> int:
    present = sum(line.startswith("GPU ") for line in _nvidia_smi("-L"))
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    return min(present, sum(one.strip() not in ("", "-1") for one in chosen.split(",")))


def cluster_address(configured: str | None) -> str | None:
    """Ray sets RAY_ADDRESS for its jobs. As a URL it is meant for Ray's own command line, and not for a driver."""
    inherited = os.environ.get("RAY_ADDRESS", "")
    return configured or (inherited if inherited not in ("", "local") and "://" not in inherited else None)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def interface_with(address: str) -> str | None:
    """The name of the network interface that has this IP address."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(each.address == address for each in found)), None)


def _nvidia_smi(*arguments: str) -> list[str]:
    if not (program := shutil.which("nvidia-smi")):
        return []
    try:
        done = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.splitlines()
