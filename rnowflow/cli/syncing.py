"""`sync`."""

import math

from rnowflow.cli import terminal
from rnowflow.config.overrides import COMMAND_LINE
from rnowflow.errors import Failed, Refused
from rnowflow.project.load import load_settings
from rnowflow.runs import atomic
from rnowflow.runs.folder import RunFolder
from rnowflow.runs.sources import project_of
from rnowflow.training.tracked import RunTracking
from rnowflow.utils.redaction import is_redacted, redact
from rnowflow.utils.textfiles import display_path
from rnowflow.utils.yamlfiles import read_yaml, to_yaml


def sync(name: str, overrides: list[str]) -> int:
    """Send the tracker whatever it lacks of a run that is not being trained."""
    run = RunFolder.find(name)
    for override in overrides:
        if not override.lstrip("+~").startswith("tracker"):
            raise Refused(f"{override.partition('=')[0]} is no key of the tracker", "remove it", COMMAND_LINE)
    record, state = run.record(), run.state()
    if state == "running":
        raise Refused(
            "is being trained, and feeds its tracker by itself", "wait until it ends", display_path(run.path)
        )
    project = project_of(run)
    settings = load_settings(project, overrides, run.config_file)
    tracker = settings.resolved()["tracker"]
    for key, value in tracker.items():
        if is_redacted(str(value)):
            raise Refused(f"tracker.{key} held a secret, which was not stored", f"add tracker.{key}=... again")

    with run.writing():
        resolved = read_yaml(run.config_file).values | {"tracker": redact(tracker)}
        if overrides:  # as `resume` does, so that the recorded id belongs to the recorded tracker
            atomic.write_text(run.config_file, to_yaml(resolved))
        tracking = RunTracking(run, settings, settings.config.project_name or project.name, resolved)
        tracking.mirror_folder()
        tracking.close(state, patience=math.inf)
    if not tracking.complete:
        raise Failed(f"the tracker still lacks part of {record['id']}. Run this again when it is back.")
    if tracking.run is None:
        raise Refused(f"the tracker {settings.config.tracker.name!r} keeps nothing", "add tracker=mlflow")
    terminal.say(f"The tracker has all of {record['id']}, up to step {run.last_metrics().get('step', 0)}.")
    return 0
