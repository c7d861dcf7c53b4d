"""Cheap training runs, and runs that the tests of a module share."""

import contextlib
import os
from unittest.mock import patch

from rnowflow import cli
from rnowflow.utils import redaction
from tests.support.projects import CONFIG, REWARDS, write_project

ONE_WORKER_CONFIG = CONFIG.replace("rollout:\n", "rollout:\n  reward_workers: 1\n")


def write_one_worker_project(folder, model, *, config=ONE_WORKER_CONFIG, **options):
    """Write a project with one reward worker. Starting more would take a third of a tiny run's time."""
    return write_project(folder, model, config=config, **options)


def reward_returning(expression):
    """Return the source of a rewards.py whose reward `letters` returns `expression`."""
    return f"{REWARDS.partition('    return')[0]}    return {expression}\n"


def train_shared_run(project, *overrides):
    """Train `project` into a folder beside it, for a fixture that outlives the isolation of a single test."""
    folder = project.parent
    with (
        patch.dict(os.environ, RNOWFLOW_HOME=str(folder / "home")),
        patch.object(redaction, "_names_by_value", {}),
        contextlib.chdir(folder),
    ):
        os.environ.pop("RAY_ADDRESS", None)
        assert cli.run(["run", "-d", str(project), "run.dir=run", *overrides]) == 0
    return folder / "run"
