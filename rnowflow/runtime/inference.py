"""Starts rollouts for a model that is not being trained. Only a local model imports torch."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import datetime

from rnowflow.interfaces import Endpoint, RemoteEngine
from rnowflow.project.project import Project
from rnowflow.rollouts.dialogue import EndpointGenerator
from rnowflow.rollouts.groups import Rollouts
from rnowflow.runtime.rollouts import start_environment


@asynccontextmanager
async def start_rollouts(
    project: Project, through: Callable[[Endpoint], Endpoint] = lambda endpoint: endpoint
) -> AsyncIterator[Rollouts]:
    """Start the project's tools and rewards, and its model or a client for its endpoint.

    `through` wraps the endpoint, for example to count or to cache its requests.
    """
    engine, config = project.settings.engine, project.settings.config.rollout
    if not isinstance(engine, RemoteEngine):
        from rnowflow.runtime import start_workers

        now = datetime.now().astimezone()
        async with start_workers(project, now, training=False, with_teacher=False) as workers:
            assert isinstance(workers.episodes, Rollouts)
            yield workers.episodes
        return
    endpoint = engine.connect(project.model.path, project.secrets)
    try:
        async with start_environment(project) as make_rollouts:
            yield make_rollouts(EndpointGenerator(config, through(endpoint), config.max_context_window))
    finally:
        await endpoint.close()
