"""The network, capabilities and resource limits of a container."""

from collections.abc import Iterator, Mapping
from typing import Any

from docker.types import LogConfig, Ulimit

from rnowflow.api import Refused
from rnowflow_plugins.sandboxes.docker import Docker
from rnowflow_plugins.sandboxes.docker.engine import Engine
from rnowflow_plugins.sandboxes.limits import MIB

# For each key, the flag in `docker info` that says whether the engine can enforce it.
_SUPPORT = {"memory_mb": "MemoryLimit", "processes": "PidsLimit", "cpus": "CpuCfsQuota"}
# Docker's default capabilities, without raw sockets, device files and the kernel's audit log. They affect only the
# container's own files and processes, and a user other than root gets none of them.
_CAPABILITIES = (
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
)


def unenforced_limits(settings: Docker, info: Mapping[str, Any]) -> Iterator[str]:
    """Yield the key of each limit that is set, but that this engine can't enforce."""
    for key, flag in _SUPPORT.items():
        if getattr(settings, key) and (info.get("CgroupDriver") == "none" or not info.get(flag)):
            yield key


def choose_network(settings: Docker, enabled: bool, networks: set[str]) -> str:
    if not enabled:
        if settings.network_name:
            raise Refused("sandbox.network_name is set, but the network is off", "add sandbox.network=true")
        return "none"
    if (name := settings.network_name or "bridge") not in networks:
        raise Refused(
            f"sandbox.network is on, but the Docker engine has no network {name!r}",
            f"set sandbox.network_name to one of: {', '.join(sorted(networks - {'none'}))}",
        )
    return name


def host_config(engine: Engine, settings: Docker, network: str) -> dict[str, Any]:
    sizes = {"core": 0} | ({"fsize": settings.file_mb * MIB} if settings.file_mb else {})
    cpus = 0 if "cpus" in unenforced_limits(settings, engine.info) else min(settings.cpus, engine.info["NCPU"])
    memory = settings.memory_mb * MIB or None
    return engine.api.create_host_config(
        network_mode=network,
        init=True,
        cap_drop=["ALL"],
        cap_add=sorted({*_CAPABILITIES, *settings.capabilities}),
        security_opt=["no-new-privileges"],
        mem_limit=memory,
        memswap_limit=memory,
        pids_limit=settings.processes or None,
        nano_cpus=int(cpus * 1e9) or None,  # Docker rejects this limit if it can't enforce it
        ulimits=[Ulimit(name=name, soft=size, hard=size) for name, size in sizes.items()],
        log_config=LogConfig(type="json-file", config={"max-size": "1m", "max-file": "2"}),
    )
