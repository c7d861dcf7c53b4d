"""Describes this machine's memory, cores, GPUs and network without importing torch or Ray."""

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
    """The memory that processes hold already."""
    bfloat16: bool


@dataclass(frozen=True)
class Machine:
    """A machine's RAM in bytes, and its GPUs."""

    memory: int
    gpus: list[Gpu]


def this_machine(*, include_hidden: bool = False) -> Machine:
    """Return the RAM, and the GPUs that report their memory, in the order of CUDA_VISIBLE_DEVICES."""
    query = "--query-gpu=index,uuid,memory.total,memory.used,compute_cap", "--format=csv,noheader,nounits"
    gpus = {}
    for line in _nvidia_smi(*query):
        with suppress(ValueError):
            index, uuid, total, used, capability = map(str.strip, line.split(","))
            gpus[index, uuid] = Gpu(int(total) * 2**20, int(used) * 2**20, float(capability) >= 8)
    if include_hidden or (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return Machine(host_memory(), list(gpus.values()))
    visible = [
        gpu
        for name in map(str.strip, chosen.split(","))
        for (index, uuid), gpu in gpus.items()
        if name == index or (name.startswith("GPU-") and uuid.startswith(name))
    ]
    return Machine(host_memory(), visible)


def host_memory() -> int:
    """Return the machine's RAM in bytes, or this process's cgroup limit if that is lower."""
    total: int = psutil.virtual_memory().total
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int((CGROUP / limit).read_text()))
    return total


def usable_cores(limit: int) -> int:
    """Return the cores that this process's affinity and cgroup allow, up to `limit`."""
    if hasattr(os, "sched_getaffinity"):
        limit = min(limit, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = map(int, (CGROUP / "cpu.max").read_text().split())
        limit = min(limit, math.ceil(quota / period))
    return limit


def visible_gpus() -> int:
    present = sum(line.startswith("GPU ") for line in _nvidia_smi("-L"))
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    return min(present, sum(name.strip() not in ("", "-1") for name in chosen.split(",")))


def cluster_address(configured: str | None) -> str | None:
    """Return the address of the Ray cluster to join, or None.

    Ray sets RAY_ADDRESS for its jobs. If it holds a URL, it is meant for Ray's command line and not for a driver.
    """
    inherited = os.environ.get("RAY_ADDRESS", "")
    return configured or (inherited if inherited not in ("", "local") and "://" not in inherited else None)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def interface_with(address: str) -> str | None:
    """Return the name of the network interface that has this IP address."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)


def _nvidia_smi(*arguments: str) -> list[str]:
    if not (program := shutil.which("nvidia-smi")):
        return []
    try:
        result = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return result.stdout.splitlines()
