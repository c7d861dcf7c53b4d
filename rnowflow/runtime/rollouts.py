"""Builds the rollout layer's objects from a project. The layers below take only the settings they need."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rnowflow.interfaces import ChatFormat
from rnowflow.project.load import Project
from rnowflow.rollouts.demonstrations import Demonstrations
from rnowflow.rollouts.rescoring import can_rescore, start_rescoring
from rnowflow.rollouts.rubric import Rubric
from rnowflow.rollouts.scorer import Scorer
from rnowflow.rollouts.start import start_environment
from rnowflow.sandboxing.boxes import SandboxManager, start_sandboxes
from rnowflow.tools.toolbox import Toolbox, start_toolbox

__all__ = [
    "can_rescore",
    "make_demonstrations",
    "make_rubric",
    "make_scorer",
    "start_environment",
    "start_rescoring",
    "start_tools",
]


@asynccontextmanager
async def start_tools(project: Project) -> AsyncIterator[tuple[Toolbox, SandboxManager | None]]:
    """Start the project's tools, and its sandboxes if any row needs one."""
    async with start_sandboxes(project) as sandboxes, start_toolbox(project, sandboxes) as toolbox:
        yield toolbox, sandboxes


def make_demonstrations(project: Project, chat: ChatFormat, context: int) -> Demonstrations:
    return Demonstrations(project, chat, context)


def make_rubric(project: Project) -> Rubric:
    return Rubric(project)


def make_scorer(project: Project) -> Scorer:
    return Scorer(project)
