"""The `--detach` flag of `run` and `resume`."""

from rnowflow.cli import terminal
from rnowflow.workflows.background import EarlyExit, start_detached


def detach(arguments: list[str], *, as_json: bool) -> int:
    """Run the command line `arguments` in the background, and print the id of its run."""
    result = start_detached([argument for argument in arguments if argument != "--detach"], terminal.note)
    if isinstance(result, EarlyExit):
        if result.document is not None:
            terminal.say_json(result.document)
        return result.status
    say_detached(result.id, result.summary if as_json else None, "in the background")
    return 0


def say_detached(run_id: str, document: object, where: str) -> None:
    """Print a run's id, or `document` in its place, and the commands that follow and stop the run."""
    if document is None:
        terminal.say(run_id)
    else:
        terminal.say_json(document)
    terminal.note(f"The run continues {where}.\n  rnowflow logs -f {run_id}\n  rnowflow stop {run_id}")
