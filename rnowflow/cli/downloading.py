"""`download`."""

import logging
import shutil
from pathlib import Path

from rnowflow.cli import terminal
from rnowflow.errors import Refused
from rnowflow.project.load import load_settings
from rnowflow.runs import atomic
from rnowflow.runs.folder import RunFolder
from rnowflow.runs.ollama import write_modelfile
from rnowflow.runs.sources import ModelSource, find_base, project_of, read_adapter
from rnowflow.utils.redaction import redact
from rnowflow.utils.textfiles import display_path
from rnowflow.workflows.model_card import model_card

log = logging.getLogger(__name__)

_BASE_FLAG = "--base FOLDER"


def download(
    name: str, output: Path, step: int | None, *, merge: bool, dtype: str | None, base: Path | None
) -> int:
    run, output = RunFolder.find(name), vacant(output)
    if dtype and not merge:
        raise Refused("--dtype is for a merged model; an adapter is always float32", "add --merge, or remove it")
    settings = load_settings(project_of(run), [], run.config_file)
    with atomic.filling(output) as folder:
        step = _copy_weights(run, step, folder)
        near = [Path(), run.path, project_of(run)]
        source = read_adapter(folder)
        if source is None:
            for flag in [flag for flag, value in (("--dtype", dtype), ("--base", base)) if value]:
                log.warning("%s has no effect: the run trained a whole model, which is copied as it is.", flag)
        elif merge:
            from rnowflow.modeling.merging import merge_in_place

            source = find_base(source, near, base, _BASE_FLAG)
            quantized = settings.config.model.tuning == "qlora"
            merge_in_place(settings.model, source.weights_path(), folder, dtype or "float32", quantized=quantized)
        elif base or source.is_local:
            source = _point_to_base(source, near, base)
        if merge or source is None:
            write_modelfile(folder, list(run.tools().values()))
        card = model_card(run, settings.config, step, source.base if source else None, folder)
        atomic.write_text(folder / "README.md", redact(card))
    terminal.say(
        f"Wrote the {'adapter' if source and not merge else 'model'} of step {step} to {display_path(output)}"
    )
    return 0


def vacant(output: Path) -> Path:
    if output.exists() and (
        not output.is_dir() or any(entry.name != atomic.STAGING for entry in output.iterdir())
    ):
        raise Refused("is not an empty folder", "choose another --output", display_path(output))
    return output.resolve()


def _point_to_base(source: ModelSource, near: list[Path], given: Path | None) -> ModelSource:
    """Have the adapter name the folder where its base is now. Without a base, it is still worth writing."""
    try:
        source = find_base(source, near, given, _BASE_FLAG)
    except Refused as refusal:
        if given:
            raise
        log.warning("The adapter can't be loaded as it is: %s", refusal)
        return source
    assert source.adapter is not None
    source.stamp(source.adapter)
    log.warning("The adapter needs its base model, which is the folder %s. --merge includes it.", source.base)
    return source


def _copy_weights(run: RunFolder, step: int | None, folder: Path) -> int:
    record, steps = run.record(), run.checkpoints.steps()
    saved_step = record.get("model_step") if run.model_folder.is_dir() else None
    if saved_step is not None and (
        saved_step == step if step is not None else saved_step >= max(steps, default=0)
    ):
        shutil.copytree(run.model_folder, folder, dirs_exist_ok=True)
        return int(saved_step)
    checkpoint = None
    if step is None:
        checkpoint = run.checkpoints.latest()
    elif step in steps:
        checkpoint = run.checkpoints.at(step)
    if checkpoint is None:
        cause = "has saved no weights yet" if step is None else f"has no whole checkpoint of step {step}"
        fix = (
            f"it has step {', '.join(map(str, steps))}; trainer.save_step keeps more"
            if steps
            else "let it train on"
        )
        raise Refused(cause, fix, display_path(run.path))
    checkpoint.copy_model(folder)
    return checkpoint.progress.step
