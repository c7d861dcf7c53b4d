"""Starts what episodes need. Nothing here imports torch unless a local model is asked for."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import datetime

from rnowflow.parts import Endpoint, RemoteEngine
from rnowflow.project.load import Project
from rnowflow.rollouts.dialogue import RemoteSpeaker, Speaker
from rnowflow.rollouts.groups import Rollouts
from rnowflow.sandboxing.boxes import start_boxes
from rnowflow.tools.toolbox import start_toolbox
from rnowflow.usercode.scorer import Scorer


@asynccontextmanager
async def start_environment(project: Project) -> AsyncIterator[Callable[[Speaker], Rollouts]]:
    """The sandboxes, tools and rewards, waiting for a model. They start first, since they are refused sooner."""
    async with start_boxes(project) as boxes, start_toolbox(project, boxes) as toolbox:
        scorer = Scorer(project)
        try:
            yield lambda speaker: Rollouts(project, speaker, toolbox, boxes, scorer)
        finally:
            await scorer.close()


@asynccontextmanager
async def start_rollouts(
    project: Project, through: Callable[[Endpoint], Endpoint] = lambda endpoint: endpoint
) -> AsyncIterator[Rollouts]:
    """For a model that is not being trained, whether it is local or behind an endpoint, reached `through` this."""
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
        async with start_environment(project) as rollouts_of:
            yield rollouts_of(RemoteSpeaker(config, through(endpoint), config.max_context_window))
    finally:
        await endpoint.close()
