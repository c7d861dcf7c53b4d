"""Stops a run that another process is training, and saves the model of a run that has not finished."""

import time
from pathlib import Path

from rnowflow.errors import Refused
from rnowflow.runs import atomic
from rnowflow.runs.folder import RunFolder
from rnowflow.utils.textfiles import display_path

_POLL_SECONDS = 0.2


def stop_run(run: RunFolder) -> None:
    """Ask a running run to save a checkpoint and stop, and wait until it has."""
    run.stop_request.touch()
    while run.is_locked():
        time.sleep(_POLL_SECONDS)


def save_latest_model(run: RunFolder) -> Path:
    """Write the run's `model/` from its latest checkpoint, unless the run has finished. Return that folder."""
    with run.writing():
        if run.record()["state"] != "finished":
            if (checkpoint := run.checkpoints.latest()) is None:
                raise Refused(
                    "the run has saved no step, so there is no model", "resume it first", display_path(run.path)
                )
            with atomic.folder(run.model_folder) as folder:
                checkpoint.copy_model(folder)
            run.update_record(model_step=checkpoint.progress.step)
    return run.model_folder
