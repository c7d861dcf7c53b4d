"""Resolves `runtime=auto` for a config on this machine."""

import logging

from rnowflow.config.limits import placement_keys
from rnowflow.config.validate import Settings
from rnowflow.interfaces import StandaloneEngine
from rnowflow.utils.machine import cluster_address, visible_gpus

log = logging.getLogger(__name__)


def choose_runtime(settings: Settings, gpus: int | None = None) -> tuple[str, str | None]:
    """Return the runtime's name, and the reason if the config says `auto`. `gpus` replaces the real count."""
    config, runtime = settings.config, settings.config.runtime
    if runtime.name != "auto":
        return runtime.name, None
    if cluster_address(runtime.address):
        return "ray", "a cluster's address is given"
    if keys := placement_keys(runtime):
        return "ray", f"{keys[0]} is set"
    if runtime.device.startswith("cuda:"):
        return "local", "runtime.device names one GPU"
    if isinstance(settings.engine, StandaloneEngine) and config.samples:
        return "ray", f"{config.rollout.engine} samples"
    if runtime.device != "cpu" and (gpus := gpus or visible_gpus()) > 1:
        return "ray", f"there are {gpus} GPUs"
    return "local", "there is one device"


def announce_runtime(settings: Settings) -> str:
    """Return the runtime's name, and log why it was chosen."""
    name, reason = choose_runtime(settings)
    if reason:
        log.info("Using runtime=%s, since %s.", name, reason)
    return name
