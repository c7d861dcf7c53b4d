"""What this machine has, found out without importing torch or Ray."""

import ipaddress
import math
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def usable_cores(most: int) -> int:
    """At most `most`, lowered to this process's share of the machine."""
    if hasattr(os, "sched_getaffinity"):
        most = min(most, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = map(int, (CGROUP / "cpu.max").read_text().split())
        most = min(most, math.ceil(quota / period))
    return most


def visible_gpus() -> int:
    if not (program := shutil.which("nvidia-smi")):
        return 0
    try:
        listed = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    present = sum(line.startswith("GPU ") for line in listed.splitlines())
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
