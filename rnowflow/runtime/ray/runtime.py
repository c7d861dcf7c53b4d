"""Starts a run's workers on Ray."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime

from rnowflow.interfaces import StandaloneEngine
from rnowflow.project.project import Project
from rnowflow.runtime.fitting import fit_to_machines
from rnowflow.runtime.ray.connection import Cluster, connected
from rnowflow.runtime.ray.layout import plan
from rnowflow.runtime.workers import Workers
from rnowflow.utils.machine import cluster_address

log = logging.getLogger(__name__)


@asynccontextmanager
async def start_on_ray(project: Project, now: datetime) -> AsyncIterator[Workers]:
    """Start or join a cluster, and keep the run's actors on it until the block ends."""
    engine, address = project.settings.engine, project.settings.config.runtime.address
    if isinstance(engine, StandaloneEngine) and not (project.supervised or cluster_address(address)):
        engine.check_installed()
    with connected(address) as cluster:
        from rnowflow.runtime.ray.workers import start_actors  # it imports Ray

        if cluster_address(address):
            project = _fit_to_cluster(cluster, project, now)
        layout = plan(project.settings, cluster.hardware())
        log.info("On %s: %s.", "a private Ray" if cluster.private else f"Ray at {cluster.address}", layout)
        async with start_actors(cluster, layout, project, now) as workers:
            yield workers


def _fit_to_cluster(cluster: Cluster, project: Project, now: datetime) -> Project:
    runtime = project.settings.config.runtime
    if runtime.device == "cpu" or not (runtime.gpus or cluster.hardware().total("GPU")):
        return project
    if machines := cluster.gpu_machines(runtime.stall_minutes * 60):
        return fit_to_machines(project, now, machines, training=True)
    log.warning("The memory of the cluster's GPUs can't be read, so the run is not planned.")
    return project
