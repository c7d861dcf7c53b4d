"""A run's folder, and the index that finds it by id."""

import fcntl
import json
import logging
import math
import os
import re
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from rnowflow import __version__
from rnowflow.errors import Refused, closest
from rnowflow.home import home
from rnowflow.redaction import redact
from rnowflow.runs import atomic
from rnowflow.runs.checkpoints import Checkpoints
from rnowflow.runs.versioned import read_record
from rnowflow.textfiles import shown

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LAST = "last"
GIVEN_ID = "RNOWFLOW_RUN_ID"
"""A submitted run has the id that its submitter was told."""

_LOCK_TRIES = 10


def new_run_id(project: str) -> str:
    if given := os.environ.pop(GIVEN_ID, None):
        return given
    slug = re.sub(r"[^a-z0-9]+", "-", project.lower())[:32].strip("-") or "run"
    return f"{slug}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def run_folder_for(run_id: str, chosen: str | None, project: Path | None) -> Path:
    """`run.dir` if it is set, or else a new folder under the project's `runs`, or under this folder's."""
    return (Path(chosen).expanduser() if chosen else (project or Path()) / "runs" / run_id).resolve()


def ensure_vacant(path: Path) -> None:
    if is_run(path):
        fix = f"go on with `rnowflow resume {shown(path)}`, or choose another run.dir"
        raise Refused("already holds a run", fix, shown(path))
    if path.exists() and (not path.is_dir() or any(one.name != ".lock" for one in path.iterdir())):
        raise Refused("is not an empty folder", "choose another run.dir", shown(path))


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file()


def known_runs() -> dict[str, Path]:
    """By id, the runs started by this user that are still where they were last seen."""
    paths = {link.name: link.resolve() for link in (home() / "runs").glob("[!.]*")}
    return {run_id: path for run_id, path in paths.items() if run_id != LAST and is_run(path)}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self.log_file = path / "run.log"
        self.model_folder = path / "model"
        self.start_folder = path / "start"
        self.stop_request = path / ".stop"
        """Asks the process that trains the run to stop. Unlike a signal, it reaches another machine."""
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._metrics_file = path / "metrics.jsonl"
        self._updating = threading.Lock()  # the tracker's thread records its id

    @classmethod
    def find(cls, run: str) -> Self:
        """By folder or by id. `last` is the one that was started or resumed last."""
        if path := cls.locate(run):
            (found := cls(path)).record()
            return found
        near = closest(run, known_runs())
        raise Refused(f"there is no run {run!r}", f"did you mean '{near}'?" if near else "see `rnowflow status`")

    @staticmethod
    def locate(run: str) -> Path | None:
        paths = Path(run).expanduser(), Path("runs") / run, home() / "runs" / run
        return next((path.resolve() for path in paths if is_run(path)), None)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Only one process writes a run. The system releases the lock however that process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise Refused(
                f"can't be written: {error.strerror}", "choose another run.dir", shown(self.path)
            ) from error
        with lock:
            for _ in range(_LOCK_TRIES):  # `status` and `logs` hold it for an instant, to see whether it is held
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
            else:
                raise Refused("is being written by another process", "stop that one first", shown(self.path))
            self.stop_request.unlink(missing_ok=True)
            yield

    def create(self, config_yaml: str, **record: Any) -> None:
        ensure_vacant(self.path)
        for name in ("rollouts", "checkpoints"):
            (self.path / name).mkdir()
        self._metrics_file.touch()
        atomic.write_text(self.config_file, config_yaml)
        self._write_json("run.json", {"format_version": FORMAT_VERSION, "rnowflow": __version__, **record})

    def record(self) -> dict[str, Any]:
        return read_record(self.path / "run.json", "a run's record", FORMAT_VERSION)

    def update_record(self, **changes: Any) -> None:
        with self._updating:
            self._write_json("run.json", self.record() | changes)

    def add_to_index(self) -> None:
        try:
            (index := home() / "runs").mkdir(parents=True, exist_ok=True)
            for name in (self.record()["id"], LAST):
                (link := index / f".{secrets.token_hex(4)}").symlink_to(self.path)
                link.replace(index / name)
        except OSError as error:
            log.warning("This run can be named by its folder only, not by its id: %s", error)

    def state(self) -> str:
        """running, finished, stopped or failed. A run whose process died has failed."""
        state: str = self.record()["state"]
        if state != "running" or self.is_locked():
            return state
        state = self.record()["state"]  # it may have ended in good order meanwhile
        return "failed" if state == "running" else state

    def is_locked(self) -> bool:
        with suppress(FileNotFoundError), (self.path / ".lock").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def append_step(self, metrics: Mapping[str, float], rollouts: Iterable[Mapping[str, Any]]) -> None:
        if lines := "".join(map(_json_line, rollouts)):
            atomic.write_text(self._rollouts_file(int(metrics["step"])), lines)
        with self._metrics_file.open("a", encoding="utf-8") as file:
            file.write(
                _json_line({key: value if math.isfinite(value) else None for key, value in metrics.items()})
            )
        atomic.sync(self._metrics_file)

    def metrics(self) -> list[dict[str, Any]]:
        # What follows the last line break is empty, or was cut short by a crash.
        return [json.loads(line) for line in self._metrics_file.read_bytes().split(b"\n")[:-1]]

    def rollouts(self, step: int) -> list[dict[str, Any]]:
        try:
            return [json.loads(line) for line in self._rollouts_file(step).read_bytes().splitlines()]
        except FileNotFoundError:
            return []

    def set_aside_after(self, step: int, name: str) -> None:
        """Keep what `rewind` would forget, in a folder of this name."""
        (folder := self.path / name).mkdir(parents=True, exist_ok=True)
        later = [row for row in self.metrics() if row["step"] > step]
        atomic.write_lines(folder / self._metrics_file.name, map(_json_line, later))
        for file in filter(Path.exists, (self._rollouts_file(row["step"]) for row in later)):
            file.replace(folder / file.name)

    def last_metrics(self) -> dict[str, Any]:
        """Empty before the first step."""
        with suppress(FileNotFoundError), self._metrics_file.open("rb") as file:
            file.seek(max(0, self._metrics_file.stat().st_size - 2**16))
            for line in file.read().split(b"\n")[-2:-1]:
                return dict(json.loads(line))
        return {}

    def rewind(self, step: int) -> None:
        """Forget the steps after `step`, which are about to be taken again."""
        kept = [row for row in self.metrics() if row["step"] <= step]
        atomic.write_text(self._metrics_file, "".join(map(_json_line, kept)))
        (self.path / "rollouts").mkdir(exist_ok=True)
        for file in (*self.path.glob("rollouts/step-*.jsonl"), *self.path.glob("evals/**/step-*.json")):
            if int(file.stem.removeprefix("step-")) > step:
                file.unlink()
        self.checkpoints.discard_after(step)

    def save_eval(self, step: int, result: Mapping[str, Any], name: str = "") -> None:
        """Without a `name` it is of the project's own held-out rows."""
        (self.path / "evals" / name).mkdir(parents=True, exist_ok=True)
        self._write_json(f"evals/{name}/step-{step:06d}.json", redact(result))

    def load_eval(self, step: int, name: str = "") -> dict[str, Any] | None:
        file = self.path / "evals" / name / f"step-{step:06d}.json"
        return json.loads(file.read_text(encoding="utf-8")) if file.is_file() else None

    def evaluated_steps(self, name: str = "") -> list[int]:
        return sorted(
            int(one.stem.removeprefix("step-")) for one in (self.path / "evals" / name).glob("step-*.json")
        )

    def _rollouts_file(self, step: int) -> Path:
        return self.path / "rollouts" / f"step-{step:06d}.jsonl"

    def _write_json(self, name: str, data: Mapping[str, Any]) -> None:
        atomic.write_text(self.path / name, json.dumps(data, indent=2) + "\n")


def _json_line(data: Mapping[str, Any]) -> str:
    return json.dumps(data) + "\n"
