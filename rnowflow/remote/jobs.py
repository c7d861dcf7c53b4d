"""The Ray Jobs REST API. Ray's own client takes a second to import, and must match the cluster's version."""

import json
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from secrets import token_hex
from typing import IO, Any
from urllib.error import HTTPError
from urllib.parse import quote, urlencode
from urllib.request import HTTPRedirectHandler, Request, build_opener

from rnowflow.errors import Failed, Refused
from rnowflow.remote.accounts import ON_CLUSTER, Account

ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
ANSWER_MARK = "rnowflow answers: "

_ALWAYS = {ON_CLUSTER: "1", "RAY_JOB_STOP_WAIT_TIME_S": "600"}  # a job that is stopped has time to save
_SECONDS = 20
_STARTING_SECONDS = 120
_TRANSFER_SECONDS = 3600
_POLL_SECONDS = 0.2


class Unreachable(Failed):
    pass


class _NoRedirects(HTTPRedirectHandler):
    """The token is for the address that the user named."""

    def redirect_request(self, *_: Any) -> None:
        return None


class Jobs:
    def __init__(self, account: Account) -> None:
        self.account = account

    def version(self) -> str:
        return str(self._json("GET", "/api/version")["ray_version"])

    def upload(self, archive: IO[bytes], size: int) -> str:
        name = f"_ray_pkg_{token_hex(16)}.zip"
        with self._open(
            "PUT", f"/api/packages/gcs/{name}", archive, {"Content-Length": str(size)}, _TRANSFER_SECONDS
        ):
            return f"gcs://{name}"

    def submit(self, arguments: Sequence[str], *, run: str | None = None, package: str | None = None) -> str:
        """Starts `rnowflow.remote.head` on the head node, and returns the job's id."""
        account, job = self.account, f"{run or 'rnowflow'}-{token_hex(4)}"
        variables = _ALWAYS | ({"MLFLOW_TRACKING_URI": account.mlflow_uri} if account.mlflow_uri else {})
        request = {
            "submission_id": job,
            "entrypoint": shlex.join([account.python, "-P", "-m", "rnowflow.remote.head", *arguments]),
            "runtime_env": {"env_vars": variables} | ({"working_dir": package} if package else {}),
            "metadata": {"rnowflow_run": run} if run else {},
        }
        self._json("POST", "/api/jobs/", request)
        return job

    def describe(self, job: str) -> dict[str, Any]:
        return dict(self._json("GET", f"/api/jobs/{quote(job)}"))

    def output(self, job: str) -> str:
        return str(self._json("GET", f"/api/jobs/{quote(job)}/logs")["logs"])

    def stop(self, job: str) -> None:
        self._json("POST", f"/api/jobs/{quote(job)}/stop")

    def of_runs(self) -> dict[str, dict[str, Any]]:
        """By run id, the newest job that trains it."""
        jobs = sorted(self._json("GET", "/api/jobs/"), key=lambda job: job.get("start_time") or 0)
        return {run: job for job in jobs if (run := (job.get("metadata") or {}).get("rnowflow_run"))}

    def ask(self, *arguments: str) -> dict[str, Any]:
        """What a short job answers, with its `node`. The job is then removed from the cluster's list."""
        job, deadline = self.submit(arguments), time.monotonic() + _STARTING_SECONDS
        while (described := self.describe(job))["status"] not in ENDED:
            if described["status"] == "PENDING" and time.monotonic() > deadline:
                self.stop(job)
                raise Unreachable(f"{self.account.address} starts no job: {described.get('message')}")
            time.sleep(_POLL_SECONDS)
        output = self.output(job)
        with suppress(Failed):
            self._json("DELETE", f"/api/jobs/{job}")
        _, marked, answer = output.rpartition(ANSWER_MARK)
        if not marked:
            said = (output.strip() or described.get("message") or "nothing").splitlines()[-1]
            fix = "install rnowflow there, or name its interpreter: rnowflow login ADDRESS --python PATH"
            raise Refused(f"rnowflow did not run on {self.account.name}, which said: {said}", fix)
        return {**json.loads(answer.partition("\n")[0]), "node": described.get("driver_node_id")}

    def fetch(self, node: str, file: str, into: IO[bytes]) -> None:
        """A file in Ray's log folder, which is the only kind that its API serves."""
        query = urlencode({"node_id": node, "filename": file, "lines": -1, "timeout": _TRANSFER_SECONDS})
        with self._open("GET", f"/api/v0/logs/file?{query}") as response:
            shutil.copyfileobj(response, into)

    def _json(self, method: str, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        with self._open(method, path, data, {"Content-Type": "application/json"}) as response:
            try:
                return json.load(response)
            except ValueError as error:
                raise Unreachable(
                    f"{self.account.address} is not a Ray Jobs server: its answer is not JSON"
                ) from error

    @contextmanager
    def _open(
        self,
        method: str,
        path: str,
        data: Any = None,
        headers: Mapping[str, str] | None = None,
        seconds: float = _SECONDS,
    ) -> Iterator[HTTPResponse]:
        account = self.account
        token = {"Authorization": f"Bearer {account.token}"} if account.token else {}
        request = Request(account.address + path, data, {**(headers or {}), **token}, method=method)
        try:
            with build_opener(_NoRedirects).open(request, timeout=seconds) as response:
                yield response
        except HTTPError as error:
            if error.code in (401, 403):
                cause = f"{account.address} {'refused the token' if token else 'wants a token'}"
                raise Refused(
                    cause, "set RAY_AUTH_TOKEN to the cluster's, and run `rnowflow login` with it"
                ) from error
            said = error.read().decode(errors="replace").strip().splitlines()[-1:] or [error.reason]
            raise Unreachable(f"{account.address} answered {error.code}: {said[0][:300]}") from error
        except (OSError, HTTPException) as error:
            raise Unreachable(f"{account.address} can't be reached: {getattr(error, 'reason', error)}") from error
