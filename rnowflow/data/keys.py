"""Tells whether two rows of a project ask for the same thing."""

from rnowflow.project import splits
from rnowflow.project.load import Project
from rnowflow.types import Entry


def task_key(project: Project, entry: Entry) -> int:
    return splits.task_key(entry, project.tools)
