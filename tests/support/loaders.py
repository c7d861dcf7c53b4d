"""Loads a project's models as the runtimes do."""

from datetime import datetime

from rnowflow.runtime.loading import ModelLoader


def model_loader(project, **options):
    return ModelLoader(project, datetime(2020, 1, 1), **options)
