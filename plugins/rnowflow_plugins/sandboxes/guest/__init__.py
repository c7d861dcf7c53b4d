"""Programs that run inside a box. They use its Python (3.9 or later) and only the standard library."""

from functools import cache
from pathlib import Path


def guest_program(python: str, name: str, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """Return the command and environment that run the guest program `name`.

    The source is passed in a variable, so that it doesn't fill the output of a `ps` that the model runs.
    """
    launcher = "import os; exec(os.environ.pop('GUEST'))"
    return [python, "-I", "-S", "-c", launcher, *arguments], {"GUEST": _source(name)}


@cache
def _source(name: str) -> str:
    return (Path(__file__).parent / f"{name}.py").read_text(encoding="utf-8")
