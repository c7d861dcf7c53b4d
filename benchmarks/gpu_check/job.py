"""What a part of the GPU check is told, and how it reports."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

RESULTS = "results.jsonl"


@dataclass(frozen=True)
class Job:
    """One part's task. `scratch` is a folder that all parts share, and that is removed after the last."""

    part: str
    folder: str
    scratch: str
    rehearsal: bool

    @classmethod
    def from_command_line(cls) -> Self:
        return cls(**json.loads(sys.argv[1]))

    @property
    def log(self) -> Path:
        return Path(self.folder, f"{self.part}.log")

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    def report(self, **result: Any) -> None:
        """Writes the result at once, so that it survives a crash or the deadline."""
        shown = {
            key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in result.items()
        }
        with Path(self.folder, RESULTS).open("a") as file:
            file.write(json.dumps({"part": self.part, **shown}) + "\n")
