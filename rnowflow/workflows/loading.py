"""Loads a project for a model that is only tried out, by `eval` and `test`."""

import logging
from pathlib import Path

from rnowflow.config.overrides import assignment, model_override
from rnowflow.config.schema import SUPERVISED
from rnowflow.errors import Refused
from rnowflow.project.load import DEMO, Project, load_project, load_settings, project_or_demo
from rnowflow.runs.folder import RunFolder
from rnowflow.runs.sources import project_of
from rnowflow.utils.yamlfiles import read_yaml

log = logging.getLogger(__name__)


def load_with_model(
    named_folder: Path | None,
    overrides: list[str],
    model: str | None,
    api_url: str | None,
    file: Path | None = None,
    *,
    prompts: bool = False,
) -> Project:
    folder, stored = project_for(named_folder, None if api_url else model)
    if file and not file.exists():
        file = folder / file
    arguments = [*choosing(model, api_url), *overrides]
    by_row = stored is not None and "split" not in RunFolder(stored.parent).record()
    project = load_project(folder, arguments, stored=stored, data_file=file, prompts=prompts, split_by_row=by_row)
    notices = project.settings.notices
    beside_the_point = [*notices.idle_in_training, *(notices.dropped if stored else ())]
    for notice in project.notices:
        if notice not in beside_the_point:
            log.warning("%s", notice)
    return project


def project_for(named_folder: Path | None, model: str | None) -> tuple[Path, Path | None]:
    """Its folder, and a run's config to use in place of the one there."""
    folder = project_or_demo(named_folder)
    if run := _run_named(model):
        own = project_of(run)
        # In its own project a run keeps its config, or another seed would hold out rows that it trained on.
        if (folder == own and not _is_warm_start(run, folder)) or (named_folder is None and folder == DEMO != own):
            return own, run.config_file
    return folder, None


def choosing(model: str | None, api_url: str | None) -> list[str]:
    """The overrides that `--model` and `--api-url` stand for. The evals of training are beside the point here."""
    chosen = ["evals=[]"]
    if api_url:
        chosen += ["rollout=openai", assignment("rollout.api_url", api_url)]
        return chosen + ([assignment("model.path", model)] if model else [])
    if run := _run_named(model):
        return [*chosen, assignment("model.path", str(run.path))]
    return chosen + ([model_override(model)] if model else [])


def _is_warm_start(run: RunFolder, folder: Path) -> bool:
    """A supervised run in a project that samples. It is tried on that project's task."""
    if read_yaml(run.config_file).values.get("dataset_type") not in SUPERVISED:
        return False
    return load_settings(folder, ["evals=[]"]).config.dataset_type not in SUPERVISED


def _run_named(model: str | None) -> RunFolder | None:
    try:
        return RunFolder.find(model) if model else None
    except Refused:
        return None
