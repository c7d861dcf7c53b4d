from collections.abc import Sequence
from pathlib import Path

from rnowflow.cli import cluster
from rnowflow.remote.accounts import Account


def submit(
    account: Account, folder: Path | None, overrides: Sequence[str], *, multirun: bool, detach: bool
) -> int:
    return cluster.submit(account, folder, overrides, multirun=multirun, detach=detach, as_json=False)
