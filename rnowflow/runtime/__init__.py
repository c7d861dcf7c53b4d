"""Starts a run's workers, in this process or as Ray actors. Only the chosen runtime's libraries are imported."""

from contextlib import AbstractAsyncContextManager
from datetime import datetime

from rnowflow.project.project import Project
from rnowflow.runtime.choice import announce_runtime, choose_runtime
from rnowflow.runtime.fitting import fit_to_this_machine
from rnowflow.runtime.workers import Workers
from rnowflow.utils.machine import cluster_address

__all__ = ["Workers", "start_workers"]


def start_workers(
    project: Project, now: datetime, *, training: bool, with_teacher: bool = True
) -> AbstractAsyncContextManager[Workers]:
    """Plan the run and start its workers. `Workers.project` has the planned settings.

    A model that is not trained always runs in this process.
    """
    settings = project.settings
    on_ray = training and choose_runtime(settings)[0] == "ray"
    if not (on_ray and cluster_address(settings.config.runtime.address)):  # a cluster is planned once it is joined
        project = fit_to_this_machine(project, now, training=training, with_teacher=with_teacher)
    if training and announce_runtime(project.settings.unplanned or project.settings) == "ray":
        from rnowflow.runtime.ray.runtime import start_on_ray

        return start_on_ray(project, now)
    from rnowflow.runtime.local import start_local

    return start_local(project, now, training=training, with_teacher=with_teacher)
