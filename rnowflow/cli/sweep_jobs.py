"""Runs a sweep's jobs, each in a process of its own: in turn, or on Ray as many at once as it has room for."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from rnowflow.cli import terminal
from rnowflow.cli.detaching import announce
from rnowflow.config.validate import Settings
from rnowflow.runs.folder import is_run
from rnowflow.runtime.choice import choose_runtime
from rnowflow.runtime.ray.connection import connected
from rnowflow.runtime.ray.layout import Hardware, plan
from rnowflow.training.stopping import stop_signals
from rnowflow.utils.processes import running

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Job:
    label: str
    arguments: list[str]
    folder: Path
    settings: Settings


@dataclass
class Results:
    statuses: list[int] = field(default_factory=list)
    stopped_by: int | None = None


def run_jobs(jobs: Sequence[Job]) -> Results:
    addresses = {job.settings.config.runtime.address for job in jobs}
    if len(jobs) == 1 or len(addresses) > 1 or any(choose_runtime(job.settings)[0] != "ray" for job in jobs):
        return _run(jobs, 1, {})
    with connected(addresses.pop()) as cluster:
        hardware = cluster.hardware()
        jobs = [_with_share(job, hardware, len(jobs)) for job in jobs]
        at_once = max(1, min(len(jobs), *(plan(job.settings, hardware).runs_that_fit(hardware) for job in jobs)))
        log.info("Ray has room for %d of the %d jobs at once.", at_once, len(jobs))
        return _run(jobs, at_once, cluster.environment)


def _with_share(job: Job, hardware: Hardware, jobs: int) -> Job:
    """Alone, a run would take a whole node."""
    config = job.settings.config
    key, resource = (
        ("gpus", "GPU") if hardware.total("GPU") and config.runtime.device != "cpu" else ("threads", "CPU")
    )
    if getattr(config.runtime, key):
        return job
    share = max(1, min(hardware.largest(resource), int(hardware.total(resource) // jobs)))
    config = config.model_copy(update={"runtime": config.runtime.model_copy(update={key: share})})
    return replace(
        job, arguments=[*job.arguments, f"runtime.{key}={share}"], settings=replace(job.settings, config=config)
    )


def _run(jobs: Sequence[Job], at_once: int, environment: dict[str, str]) -> Results:
    results, waiting = Results(), list(enumerate(jobs))
    active: dict[subprocess.Popen[str], tuple[Job, ExitStack]] = {}

    def stop(number: int, _: object = None) -> None:
        results.stopped_by = results.stopped_by or number
        for process in list(active):
            process.send_signal(number)

    with ExitStack() as everything:
        for number in stop_signals():
            everything.callback(signal.signal, number, signal.signal(number, stop))
        while active or (waiting and not results.stopped_by):
            while waiting and len(active) < at_once and not results.stopped_by:
                index, job = waiting.pop(0)
                terminal.note(f"\nJob {index + 1} of {len(jobs)}: {job.label}", "bold")
                own = everything.enter_context(ExitStack())
                active[own.enter_context(_started(job, f"[{index + 1}] " * (at_once > 1), environment))] = job, own
            time.sleep(_POLL_SECONDS)
            for process, (job, own) in list(active.items()):
                if is_run(job.folder) and (job.folder / "run.log").exists():
                    announce(job.folder)
                if (status := process.poll()) is not None:
                    del active[process]
                    own.close()
                    results.statuses.append(status)
                    if status == 128 + signal.SIGTERM and not results.stopped_by:  # `rnowflow stop` on one job
                        stop(signal.SIGTERM)
    return results


@contextmanager
def _started(job: Job, prefix: str, environment: dict[str, str]) -> Iterator["subprocess.Popen[str]"]:
    """With a `prefix`, each line that it prints gets it."""
    command = [sys.executable, "-P", "-m", "rnowflow", "run", "--local", *job.arguments]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} if prefix else {}
    with running(command, env={**os.environ, **environment}, **streams) as process:

        def relay() -> None:
            for line in process.stdout or ():
                terminal.note(prefix + line.rstrip("\n"))

        (relaying := threading.Thread(target=relay, daemon=True)).start()
        yield process
        relaying.join(2)
