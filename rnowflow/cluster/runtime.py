"""Starts a run's workers on Ray."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime

from rnowflow.cluster.connection import connected
from rnowflow.cluster.layout import plan
from rnowflow.machine import cluster_address
from rnowflow.parts import StandaloneEngine
from rnowflow.project.load import Project
from rnowflow.runtime.workers import Workers

log = logging.getLogger(__name__)


@asynccontextmanager
async def start_on_ray(project: Project, now: datetime) -> AsyncIterator[Workers]:
    engine, address = project.settings.engine, project.settings.config.runtime.address
    if isinstance(engine, StandaloneEngine) and not (project.supervised or cluster_address(address)):
        engine.check_installed()
    with connected(address) as cluster:
        from rnowflow.cluster.workers import start_actors  # it imports Ray

        layout = plan(project.settings, cluster.hardware())
        log.info("On %s: %s.", "a private Ray" if cluster.private else f"Ray at {cluster.address}", layout)
        async with start_actors(cluster, layout, project, now) as workers:
            yield workers
