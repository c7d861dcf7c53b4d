"""Starts what episodes need. Nothing here imports torch unless a local model is asked for."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from rnowflow.project.load import Project
from rnowflow.rollouts.dialogue import Generator
from rnowflow.rollouts.groups import Rollouts
from rnowflow.rollouts.scorer import Scorer
from rnowflow.sandboxing.boxes import start_sandboxes
from rnowflow.tools.toolbox import start_toolbox


@asynccontextmanager
async def start_environment(project: Project) -> AsyncIterator[Callable[[Generator], Rollouts]]:
    """The sandboxes, tools and rewards, waiting for a model. They start first, since they are refused sooner."""
    async with start_sandboxes(project) as boxes, start_toolbox(project, boxes) as toolbox:
        scorer = Scorer(project)
        try:
            yield lambda generator: Rollouts(project, generator, toolbox, boxes, scorer)
        finally:
            await scorer.close()
