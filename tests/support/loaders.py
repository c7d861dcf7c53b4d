"""Loads a project's models as the runtimes do."""

from datetime import datetime

from rnowflow.runtime.loading import ModelLoader
from rnowflow.runtime.workers import model_spec


def model_loader(project, **options):
    return ModelLoader(model_spec(project, datetime(2020, 1, 1)), **options)
