"""The `doctor` command."""

from typing import Annotated

import typer
from typer import Argument, Option

from rnowflow.cli.commands.options import Json, on_cluster
from rnowflow.errors import Refused

app = typer.Typer()


@app.command()
def doctor(
    run: Annotated[
        str | None,
        Argument(metavar="[RUN]", help="Or TRL's trainer_state.json. Default: last.", show_default=False),
    ] = None,
    symptom: Annotated[str | None, Option(help="Look up a problem or a question in words, without a run.")] = None,
    as_json: Json = False,
) -> int:
    """Say why a run isn't learning, and what to change."""
    from rnowflow.cli import doctoring

    if run and symptom is not None:
        raise Refused("--symptom looks at no run", "keep one of the two")
    if symptom is None and (remote := on_cluster(run or "last")):
        return remote.forward("doctor", *["--json"] * as_json)
    return doctoring.examine(run or "last", as_json) if symptom is None else doctoring.explain(symptom, as_json)
