"""The commands as they are when the user is logged in to a cluster: they are carried out on its head node."""

import hashlib
import json
import logging
import re
import signal
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rnowflow.cli import terminal
from rnowflow.errors import Failed, Refused
from rnowflow.remote.accounts import Account, Accounts, selected_account
from rnowflow.remote.jobs import ENDED, Jobs, Unreachable
from rnowflow.runs import atomic
from rnowflow.runs.folder import LAST, RunFolder, new_run_id
from rnowflow.utils.home import home
from rnowflow.utils.textfiles import display_path

log = logging.getLogger(__name__)

_MOST_BYTES = 100 * 2**20  # the Jobs server takes no larger request
_POLL_SECONDS = 1.0
_OUTAGE_SECONDS = 60
_STARTED = re.compile(r"^(?:\[\d+\] )?Run \S+: \d+ steps", re.MULTILINE)
_RAYS_OWN = re.compile(r"^(?:.*\sINFO job_manager\.py:\d+ -- |Running entrypoint for job ).*\n", re.MULTILINE)


def submit(
    account: Account, folder: Path | None, overrides: Sequence[str], *, multirun: bool, detach: bool
) -> int:
    """The cluster checks the project, since its models and paths may exist only there."""
    from rnowflow.project.load import DEMO, project_or_demo

    project, jobs = project_or_demo(folder), Jobs(account)
    if not project.is_dir():
        raise Refused(
            "there is no such folder", "point -d at the folder that holds config.yml", display_path(project)
        )
    run = new_run_id(project.name if project != DEMO else "demo")
    with tempfile.TemporaryFile() as archive:
        _zip(project, archive)
        size = archive.tell()
        archive.seek(0)
        package = jobs.upload(archive, size)
    job = jobs.submit(
        ["train", run, project.name or "project", *["-m"] * multirun, *overrides], run=run, package=package
    )
    terminal.note(f"Submitted {run} to {account.name}. To train here instead, add --local.")
    return RemoteRun(jobs, run).watch(job, detach=detach)


def list_runs(account: Account) -> list[dict[str, Any]]:
    """As `status --json` there, with the runs that are still waiting to start."""
    jobs = Jobs(account)
    runs: list[dict[str, Any]] = json.loads(jobs.ask("ask", "status", "--json")["out"] or "[]")
    known = {run["id"] for run in runs}
    runs += [
        _unstarted(run, job)
        for run, job in jobs.of_runs().items()
        if run not in known and job["status"] not in ENDED
    ]
    return [run | {"cluster": account.name} for run in runs]


@dataclass(frozen=True)
class RemoteRun:
    jobs: Jobs
    id: str

    @classmethod
    def find(cls, name: str) -> Self | None:
        """None if the run is on this machine, or can be nowhere else."""
        if RunFolder.locate(name) or Path(name).exists() or not (account := selected_account()):
            return None
        run = account.last_run if name == LAST else name  # the cluster's own `last` may be a colleague's
        return cls(Jobs(account), run) if run else None

    def forward(self, command: str, *options: str) -> int:
        answer = self.jobs.ask("ask", command, self.id, *options)
        if answer["status"] == 2 and (job := self.jobs.of_runs().get(self.id)):
            return self._without_folder(command, options, job, answer)
        return _show(answer)

    def stop(self, *, save_model: bool, ask: bool) -> int:
        if ask and not terminal.confirm(f"Stop {self.id} on {self.jobs.account.name}? It can be resumed."):
            return 1
        return self.forward("stop", "--yes", *["--save-model"] * save_model)

    def logs(self, lines: int | None, *, follow: bool) -> int:
        job = self.jobs.of_runs().get(self.id) if follow else None
        if job is None or job["status"] in ENDED:
            return self.forward("logs", *([] if lines is None else ["-n", str(lines)]))
        return self._relay(job["submission_id"], until_started=False, last_lines=lines)

    def resume(self, overrides: Sequence[str], *, detach: bool) -> int:
        return self.watch(self.jobs.submit(["become", "resume", self.id, *overrides], run=self.id), detach=detach)

    def download(self, output: Path, options: Sequence[str]) -> int:
        terminal.note(f"Packing the model on {self.jobs.account.name} ...")
        if (answer := self.jobs.ask("pack", self.id, *options))["status"]:
            return _show(answer)
        with atomic.filling(output) as folder, tempfile.TemporaryFile(dir=folder) as archive:
            try:
                self.jobs.fetch(answer["node"], answer["file"], archive)
            finally:
                self.jobs.ask("discard", answer["file"])
            archive.seek(0)
            if hashlib.file_digest(archive, "sha256").hexdigest() != answer["sha256"]:
                raise Failed("The model was damaged on its way here. Download it again.")
            archive.seek(0)
            with tarfile.open(fileobj=archive) as tar:
                tar.extractall(folder, filter="data")
        return _show(answer | {"out": f"{answer['out']} to {display_path(output)}"})

    def watch(self, job: str, *, detach: bool) -> int:
        """Until it ends, or with `detach` until it has started, so that a refusal is seen."""
        self._remember()
        try:
            status = self._relay(job, until_started=detach)
        except KeyboardInterrupt:
            status, detach = 128 + signal.SIGINT, True
        if detach and self.jobs.describe(job)["status"] not in ENDED:
            terminal.say(self.id)
            terminal.note(f"It goes on on the cluster.\n  rnowflow logs -f {self.id}\n  rnowflow stop {self.id}")
        elif status == 0:
            terminal.note(f"Those paths are on the cluster. To fetch the model: rnowflow download {self.id}")
        return status

    def _relay(self, job: str, *, until_started: bool, last_lines: int | None = None) -> int:
        said, heard_at = None if last_lines is not None else 0, time.monotonic()
        while True:
            try:
                described, output = self.jobs.describe(job), _RAYS_OWN.sub("", self.jobs.output(job))
            except Unreachable as outage:
                if time.monotonic() - heard_at > _OUTAGE_SECONDS:
                    raise Failed(f"{outage}\nThe run may be going on: rnowflow logs -f {self.id}") from outage
            else:
                lines, heard_at = output.split("\n")[:-1], time.monotonic()
                for line in lines[max(0, len(lines) - (last_lines or 0)) if said is None else said :]:
                    terminal.note(line)
                said = len(lines)
                if described["status"] in ENDED:
                    return _exit_status(described, silent=not lines)
                if until_started and _STARTED.search(output):
                    return 0
            time.sleep(_POLL_SECONDS)

    def _without_folder(
        self, command: str, options: Sequence[str], job: dict[str, Any], refusal: dict[str, Any]
    ) -> int:
        """A sweep has no run of its own id, and a run has no folder until its workers have started."""
        if "there is no run" not in refusal["err"] or command not in ("stop", "logs", "status"):
            return _show(refusal)
        facts = _unstarted(self.id, job)
        if command == "logs":
            terminal.say(_RAYS_OWN.sub("", self.jobs.output(job["submission_id"])).rstrip())
        elif command == "stop" and job["status"] not in ENDED:
            self.jobs.stop(job["submission_id"])
            terminal.say(f"{self.id} has been told to stop.")
        elif "--json" in options:
            terminal.say_json(facts)
        else:
            terminal.say(f"{self.id}: {facts['state']}. For more: rnowflow logs {self.id}")
        return 0

    def _remember(self) -> None:
        accounts = Accounts.load()
        accounts.named(self.jobs.account.name).last_run = self.id
        accounts.save()
        (home() / "runs" / LAST).unlink(missing_ok=True)  # only a link, which the next run here makes anew


def _zip(project: Path, archive: Any) -> None:
    from rnowflow.project.travel import belongs_to_project
    from rnowflow.runtime.ray.files import files_in

    files = list(files_in(project, lambda path: path == project / ".env" or belongs_to_project(path)))
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
        for file in files:
            zipped.write(file, file.relative_to(project))
            if archive.tell() > _MOST_BYTES:
                largest = max(files, key=lambda one: one.stat().st_size)
                cause = (
                    f"is over Ray's limit of {_MOST_BYTES >> 20} MiB; its largest file is {display_path(largest)}"
                )
                raise Refused(
                    cause,
                    "put large files on the cluster's disk, and name their paths there",
                    display_path(project),
                )


def _unstarted(run: str, job: dict[str, Any]) -> dict[str, Any]:
    state = {"SUCCEEDED": "finished", "FAILED": "failed", "STOPPED": "stopped"}.get(job["status"], "submitted")
    created = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime((job.get("start_time") or 0) / 1000))
    return dict.fromkeys(("steps", "reward", "loss", "cost", "dir")) | {
        "id": run,
        "state": state,
        "step": 0,
        "seconds": 0.0,
        "created": created,
    }


def _exit_status(job: dict[str, Any], *, silent: bool) -> int:
    code = job.get("driver_exit_code")
    if job["status"] == "FAILED" and (silent or code is None):
        raise Failed(f"The job failed on the cluster: {job.get('message')}")
    return 0 if job["status"] == "SUCCEEDED" else code if code and code > 0 else 1


def _show(answer: dict[str, Any]) -> int:
    if answer["err"]:
        terminal.note(answer["err"].rstrip("\n"))
    if answer["out"]:
        terminal.say(answer["out"].rstrip("\n"))
    return int(answer["status"])
