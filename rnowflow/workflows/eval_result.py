"""The result of an evaluation, as the Python API returns it."""

import json
from pathlib import Path
from typing import Any

from rnowflow.errors import Refused
from rnowflow.evaluation.episodes import read_episodes
from rnowflow.evaluation.results import Result, measures
from rnowflow.utils.redaction import redact

_BULKY_KEYS = ("per_entry", "taught")


class EvalResult(dict[str, Any]):
    """The scores of one evaluation: a dict with the keys that `rnowflow eval --json` prints."""

    name: str | None
    """The name under which `compare` and the commands find this result, or None if it could not be saved."""
    per_entry: dict[str, dict[str, float]]
    """The scores of each entry, by the `key` that its episodes have."""

    def __init__(self, result: Result, name: str | None, episodes_file: Path | None) -> None:
        shown = {key: value for key, value in result.items() if key not in _BULKY_KEYS}
        super().__init__(json.loads(json.dumps(redact(shown))))  # the same types as in a stored result
        self.name, self.per_entry, self._episodes_file = name, result.get("per_entry", {}), episodes_file

    @property
    def scores(self) -> dict[str, float]:
        """The measures alone, such as `pass@1` and `reward/mean`."""
        return measures(self)

    def episodes(self) -> list[dict[str, Any]]:
        """Read the episodes behind the scores. Each has its `messages`, `rewards` and `outcome`."""
        if self._episodes_file is None or not self._episodes_file.is_file():
            cause = "no episodes are stored with this result"
            raise Refused(cause, "only an eval that samples replies and is saved has episodes")
        return read_episodes(self._episodes_file)

    def __repr__(self) -> str:
        scores = [f"{name}={value:.3f}" for name, value in self.scores.items()] or ["no score"]
        return f"<EvalResult {', '.join(scores)} on {self.get('entries', 0):,} entries>"
