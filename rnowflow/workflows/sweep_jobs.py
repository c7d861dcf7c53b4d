"""Runs each job of a sweep in its own process: one after another, or on Ray as many at once as fit."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from rnowflow.config.validate import Settings
from rnowflow.runs.folder import RunFolder, is_run
from rnowflow.runtime.choice import choose_runtime
from rnowflow.runtime.ray.connection import connected
from rnowflow.runtime.ray.layout import Hardware, plan
from rnowflow.training.stopping import stop_signals
from rnowflow.utils.processes import running

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_STDERR = 2


@dataclass(frozen=True)
class Job:
    """One combination of a sweep's overrides."""

    label: str
    """The overrides that set this job apart from the others."""
    overrides: list[str]
    arguments: list[str]
    """The arguments of the `rnowflow run` command that trains it."""
    folder: Path
    settings: Settings


@dataclass
class JobExits:
    """The exit statuses of the jobs that ran, in the order they ended, and the signal that stopped the sweep."""

    statuses: list[int] = field(default_factory=list)
    stopped_by: int | None = None


class SweepListener:
    """Receives a sweep's progress. This base class ignores all of it."""

    def job_launched(self, number: int, total: int, label: str) -> None:
        """Called just before a job's process starts. Jobs are numbered from 1."""

    def job_output(self, number: int, line: str) -> None:
        """Called with each line of the jobs that run side by side. A job that runs alone writes to stderr."""


def run_jobs(jobs: Sequence[Job], listener: SweepListener, on_first_run: Callable[[Path], None]) -> JobExits:
    """Run the jobs to their end. `on_first_run` gets the folder of the first one to load its model."""
    addresses = {job.settings.config.runtime.address for job in jobs}
    if len(jobs) == 1 or len(addresses) > 1 or any(choose_runtime(job.settings)[0] != "ray" for job in jobs):
        return _supervise(jobs, 1, {}, listener, on_first_run)
    with connected(addresses.pop()) as cluster:
        hardware = cluster.hardware()
        jobs = [_with_resource_share(job, hardware, len(jobs)) for job in jobs]
        at_once = max(1, min(len(jobs), *(plan(job.settings, hardware).runs_that_fit(hardware) for job in jobs)))
        log.info("Ray has room for %d of the %d jobs at once.", at_once, len(jobs))
        return _supervise(jobs, at_once, cluster.environment, listener, on_first_run)


def _with_resource_share(job: Job, hardware: Hardware, job_count: int) -> Job:
    """Limit a job to its share of the GPUs or cores, because by default a run takes a whole node."""
    config = job.settings.config
    uses_gpus = hardware.total("GPU") and config.runtime.device != "cpu"
    key, resource = ("gpus", "GPU") if uses_gpus else ("threads", "CPU")
    if getattr(config.runtime, key):
        return job
    share = max(1, min(hardware.largest(resource), int(hardware.total(resource) // job_count)))
    config = config.model_copy(update={"runtime": config.runtime.model_copy(update={key: share})})
    return replace(
        job, arguments=[*job.arguments, f"runtime.{key}={share}"], settings=replace(job.settings, config=config)
    )


def _supervise(
    jobs: Sequence[Job],
    at_once: int,
    environment: dict[str, str],
    listener: SweepListener,
    on_first_run: Callable[[Path], None],
) -> JobExits:
    exits, waiting, any_started = JobExits(), list(enumerate(jobs, 1)), False
    active: dict[subprocess.Popen[str], tuple[Job, ExitStack]] = {}

    def stop(signal_number: int, _: object = None) -> None:
        exits.stopped_by = exits.stopped_by or signal_number
        for process in list(active):
            process.send_signal(signal_number)

    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            for signal_number in stop_signals():
                cleanup.callback(signal.signal, signal_number, signal.signal(signal_number, stop))
        while active or (waiting and not exits.stopped_by):
            while waiting and len(active) < at_once and not exits.stopped_by:
                number, job = waiting.pop(0)
                listener.job_launched(number, len(jobs), job.label)
                on_line = partial(listener.job_output, number) if at_once > 1 else None
                job_cleanup = cleanup.enter_context(ExitStack())
                active[job_cleanup.enter_context(_launch(job, environment, on_line))] = job, job_cleanup
            time.sleep(_POLL_SECONDS)
            for process, (job, job_cleanup) in list(active.items()):
                if not any_started and is_run(job.folder) and RunFolder(job.folder).log_file.exists():
                    any_started = True
                    on_first_run(job.folder)
                if (status := process.poll()) is not None:
                    del active[process]
                    job_cleanup.close()
                    exits.statuses.append(status)
                    if status == 128 + signal.SIGTERM and not exits.stopped_by:  # `rnowflow stop` on one job
                        stop(signal.SIGTERM)
    return exits


@contextmanager
def _launch(
    job: Job, environment: dict[str, str], on_line: Callable[[str], None] | None
) -> Iterator["subprocess.Popen[str]"]:
    """Start a job. Without `on_line` it writes to this process's stderr, where it can draw progress bars."""
    command = [sys.executable, "-P", "-m", "rnowflow", "run", "--local", *job.arguments]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} if on_line else {"stdout": _STDERR}
    with running(command, env={**os.environ, **environment}, **streams) as process:

        def relay() -> None:
            if on_line and process.stdout:
                for line in process.stdout:
                    on_line(line.rstrip("\n"))

        (relay_thread := threading.Thread(target=relay, daemon=True)).start()
        yield process
        relay_thread.join(2)
