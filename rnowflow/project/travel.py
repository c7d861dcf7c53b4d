"""A project on another machine."""

import os
from dataclasses import replace
from pathlib import Path

from rnowflow.project.functions import Functions
from rnowflow.project.load import Project
from rnowflow.usercode.environment import project_python

_ROWS = 256
_LEFT_BEHIND = (".git", ".env", "__pycache__", "node_modules", ".mypy_cache", ".ruff_cache", ".pytest_cache")
_MARKS = ("run.json", "pyvenv.cfg", "conda-meta")


def belongs_to_project(path: Path) -> bool:
    """Not its runs or environments, and not `.env`, whose values travel by themselves."""
    return path.name not in _LEFT_BEHIND and not any(os.path.exists(path / mark) for mark in _MARKS)  # noqa: PTH110


def packed(project: Project) -> Project:
    """One that can be pickled. Of its rows it keeps those that workers try out when they start."""
    held_out = project.held_out.excerpt(_ROWS) if project.held_out else None
    return replace(project, train=project.train.excerpt(_ROWS), held_out=held_out)


def moved(project: Project, folder: Path) -> Project:
    """With `folder` in the place of its own."""

    def there(path: Path) -> Path:
        return folder / path.relative_to(project.folder) if path.is_relative_to(project.folder) else path

    def functions_there(functions: Functions) -> Functions:
        sources = {name: replace(source, path=there(source.path)) for name, source in functions.sources.items()}
        functions = replace(functions, folder=folder, sources=sources)
        if worker := functions.worker:
            functions.worker = replace(worker, folder=folder, sources=functions.shipped(folder))
        return functions

    project_there = replace(
        packed(project),
        folder=folder,
        rewards=functions_there(project.rewards),
        tools=functions_there(project.tools),
    )
    for rows in project_there.data:
        rows.path = there(rows.path)
    return project_there


def with_own_python(project: Project) -> Project:
    """Its requirements are installed on this machine, unless they have been before."""

    def here(functions: Functions) -> Functions:
        worker = functions.worker and replace(functions.worker, python=project_python(project.folder))
        return replace(functions, worker=worker)

    return replace(project, rewards=here(project.rewards), tools=here(project.tools))
