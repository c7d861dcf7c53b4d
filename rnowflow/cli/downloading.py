"""`download`."""

import logging
import shutil
from pathlib import Path

from rnowflow.cli import terminal
from rnowflow.errors import Refused
from rnowflow.project.load import load_settings
from rnowflow.redaction import redact
from rnowflow.runs import atomic
from rnowflow.runs.card import model_card
from rnowflow.runs.folder import RunFolder
from rnowflow.runs.sources import resolve_model
from rnowflow.textfiles import shown

log = logging.getLogger(__name__)


def download(name: str, output: Path, step: int | None, *, merge: bool, dtype: str | None) -> int:
    run, output = RunFolder.find(name), vacant(output)
    if dtype and not merge:
        raise Refused("--dtype is for a merged model; an adapter is always float32", "add --merge, or remove it")
    settings = load_settings(Path(run.record()["project"]), [], run.config_file)
    with atomic.filling(output) as folder:
        step = _copy_weights(run, step, folder)
        source = resolve_model(str(folder), [Path()])
        if source.adapter and merge:
            from rnowflow.modeling.merging import merge_in_place

            quantized = settings.config.model.tuning == "qlora"
            merge_in_place(settings.model, source.base, folder, dtype or "float32", quantized=quantized)
        elif source.adapter and Path(source.base).is_dir():
            log.warning(
                "The adapter needs its base model, which is the folder %s. --merge includes it.", source.base
            )
        elif dtype:
            log.warning("--dtype has no effect: the run trained a whole model, which is copied as it is.")
        card = model_card(run, settings.config, step, source.base if source.adapter else None, folder)
        atomic.write_text(folder / "README.md", redact(card))
    terminal.say(
        f"Wrote the {'adapter' if source.adapter and not merge else 'model'} of step {step} to {shown(output)}"
    )
    return 0


def vacant(output: Path) -> Path:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise Refused("is not an empty folder", "choose another --output", shown(output))
    return output.resolve()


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
        raise Refused(cause, fix, shown(run.path))
    checkpoint.copy_model(folder)
    return checkpoint.progress.step
