"""Where the workers live: in this process, or in Ray actors. Only a chosen runtime's libraries are imported."""

from contextlib import AbstractAsyncContextManager
from datetime import datetime

from rnowflow.project.load import Project
from rnowflow.runtime.choice import announce_runtime
from rnowflow.runtime.workers import Workers

__all__ = ["Workers", "start_workers"]


def start_workers(
    project: Project, now: datetime, *, training: bool, with_teacher: bool = True
) -> AbstractAsyncContextManager[Workers]:
    """A model that is not trained always runs in this process."""
    if training and announce_runtime(project.settings) == "ray":
        from rnowflow.cluster.runtime import start_on_ray

        return start_on_ray(project, now)
    from rnowflow.runtime.local import start_here

    return start_here(project, now, training=training, with_teacher=with_teacher)
