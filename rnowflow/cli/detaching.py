from rnowflow.cli import background
from rnowflow.workflows.background import announce as announce


def detach(arguments: list[str]) -> int:
    return background.detach(arguments, as_json=False)
