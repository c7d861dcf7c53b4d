"""Runs each part of the GPU check in its own process, with a deadline. Exits with status 1 if any fails."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_check.job import RESULTS, Job
from rnowflow.utils import privacy
from rnowflow.utils.machine import visible_gpus
from rnowflow.utils.processes import running

_ROOT = Path(__file__).resolve().parents[2]
_ENVIRONMENT = privacy.ENVIRONMENT | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
_SECONDS = 465  # leaves time to clean up within eight minutes


@dataclass(frozen=True)
class Part:
    """One part of the check: a module that is run with a `Job` as its argument."""

    name: str
    module: str
    share: int
    """The part's weight when the remaining time is divided between it and the later parts."""
    must_finish: bool = True
    """False for a part that only uses up the remaining time, so that its timeout is not a failure."""


PARTS = [
    Part("learning", "benchmarks.gpu_check.learning", 8),
    Part("memory", "benchmarks.gpu_check.memory", 6),
    Part("speed", "benchmarks.gpu_check.speed", 3),
    Part("trl", "benchmarks.gpu_check.trl_speed", 5),
    Part("tests", "benchmarks.gpu_check.tests", 0, must_finish=False),
]


def run_parts(parts: Sequence[Part], folder: Path, seconds: float, *, rehearsal: bool) -> bool:
    """Run the parts in order, and return whether all passed. Results and logs are appended in `folder`."""
    end, passed = time.monotonic() + seconds, True
    folder.mkdir(parents=True, exist_ok=True)
    (folder / RESULTS).touch()
    with tempfile.TemporaryDirectory() as scratch, (folder / RESULTS).open() as results:
        results.read()
        for index, part in enumerate(parts):
            started, shares = time.monotonic(), sum(later.share for later in parts[index:])
            limit = max(0, end - started) * (part.share / shares if shares else 1)
            job = Job(part.name, str(folder.resolve()), scratch, rehearsal)
            outcome = _run(part, job, limit)
            job.report(outcome=outcome, seconds=time.monotonic() - started, log=str(job.log))
            print(results.read(), end="", flush=True)
            passed &= outcome == "passed" or (outcome == "out of time" and not part.must_finish)
    return passed


def _run(part: Part, job: Job, limit: float) -> str:
    environment = os.environ | _ENVIRONMENT | {"RNOWFLOW_HOME": f"{job.scratch}/home"}
    if job.rehearsal:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", part.module, json.dumps(vars(job))]
    with (
        job.log.open("a") as log,
        running(command, cwd=_ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as child,
    ):
        try:
            return "failed" if child.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"


def main() -> None:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help=f"the folder for {RESULTS} and each part's log")
    parser.add_argument("--parts", nargs="+", choices=names, default=names, help="the parts to run")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="the time limit for all parts together")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at small sizes")
    arguments = parser.parse_args()
    if not (arguments.rehearse or visible_gpus()):
        parser.error("nvidia-smi lists no GPU that this process may use. To run on the CPU, add --rehearse")
    parts = [part for part in PARTS if part.name in arguments.parts]
    sys.exit(not run_parts(parts, arguments.out, arguments.seconds, rehearsal=arguments.rehearse))


if __name__ == "__main__":
    main()
