"""The options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from rnowflow.cli.remotely import RemoteRun

Overrides = Annotated[list[str] | None, Argument(metavar="[key=value]...", show_default=False)]
Run = Annotated[str, Argument(metavar="RUN", help="A run's id or folder, or `last`.")]
Folder = Annotated[Path | None, Option("-d", "--dir", help="The project's folder. Default: this one.")]
Moved = Annotated[Path | None, Option("-d", "--dir", help="The project's folder, if it has moved.")]
Model = Annotated[str | None, Option("-m", "--model", help="A preset, a Hub id, a folder or a run.")]
ApiUrl = Annotated[str | None, Option("--api-url", help="An OpenAI-compatible endpoint that serves --model.")]
Context = Annotated[int | None, Option("--max-context-window", help="Tokens in a whole episode.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Detach = Annotated[bool, Option("--detach", help="Return once the run has started, and let it go on.")]
Name = Annotated[str | None, Argument(metavar="[NAME]", help="A saved cluster.", show_default=False)]

STORED_SCORE = "A saved eval's id, a RUN for its last held-out result, or RUN@STEP."


def assignments(values: dict[str, object]) -> list[str]:
    """Flags that stand for config keys, as overrides."""
    from rnowflow.config.overrides import assignment

    given = {key: value for key, value in values.items() if value is not None}
    return [assignment(key, one) if isinstance(one, str) else f"{key}={one}" for key, one in given.items()]


def on_cluster(run: str) -> "RemoteRun | None":
    """The RUN, if it is to be looked for on the cluster that the user is logged in to."""
    from rnowflow.cli.remotely import RemoteRun

    return RemoteRun.find(run)
