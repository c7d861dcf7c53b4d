"""The client side of a team's cluster, against a scripted Jobs server. tests/cluster uses a real one."""

import io
import json
import shlex
import stat
import subprocess
import sys
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from rnowflow import __version__
from rnowflow.remote import head
from rnowflow.remote.accounts import Account, Accounts
from rnowflow.remote.jobs import ANSWER_MARK
from tests.support.projects import write_project

TOKEN = "the-token-of-the-cluster"
NO_SERVER = "http://127.0.0.1:9"


def event_line(kind, data):
    return f"rnowflow event: {json.dumps({'kind': kind, 'data': data})}\n"


class JobsServer(HTTPServer):
    """Its training jobs all have `training_log` and `exit_code`, and its short jobs all reply with `answer`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), JobsHandler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.training_log, self.exit_code, self.answer = "", None, {"version": __version__}
        self.redirect_to = self.package = None
        self.tokens, self.jobs, self.stopped = [], {}, []

    def reply(self, method, path, body):
        match method, path.strip("/").split("/")[1:]:
            case "GET", ["version"]:
                return {"ray_version": "2.61.0"}
            case "PUT", _:
                self.package = zipfile.ZipFile(io.BytesIO(body))
            case "POST", ["jobs"]:
                self.jobs[json.loads(body)["submission_id"]] = json.loads(body)
            case "POST", ["jobs", job_id, "stop"]:
                self.stopped.append(job_id)
            case "GET", ["jobs"]:
                return [self.describe(job_id) for job_id in self.jobs]
            case "GET", ["jobs", job_id]:
                return self.describe(job_id)
            case "GET", ["jobs", job_id, "logs"]:
                is_training = self.jobs[job_id]["metadata"]
                return {"logs": self.training_log if is_training else f"{ANSWER_MARK}{json.dumps(self.answer)}\n"}
        return {}

    def describe(self, job_id):
        code = self.exit_code if self.jobs[job_id]["metadata"] else 0
        status = {None: "RUNNING", 0: "SUCCEEDED"}.get(code, "FAILED")
        return self.jobs[job_id] | {"status": status, "driver_exit_code": code}


class JobsHandler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.tokens.append(self.headers.get("Authorization"))
        self.send_response(307 if self.server.redirect_to else 200)
        self.send_header("Location", f"{self.server.redirect_to}{self.path}")
        self.end_headers()
        self.wfile.write(json.dumps(self.server.reply(self.command, self.path, body)).encode())

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with JobsServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server():
    """A server that the user is logged in to, with a project in the working folder."""
    write_project(Path(), files={".env": "SOME_KEY=the-value"})
    with serving() as server:
        Accounts({"team": Account("team", server.address, TOKEN)}, "team").save()
        yield server


def test_login_saves_a_cluster_for_its_owner_only(rnowflow):
    with serving() as server:
        assert rnowflow("login", f"{server.address}/", "--token", TOKEN, "--mlflow-uri", server.address).err == ""
        server.answer = {"version": "0.0.1", "a_field_of_a_later_release": 1}
        assert "The cluster has rnowflow 0.0.1" in rnowflow("login", server.address, "--token", TOKEN).err
    assert set(server.tokens) == {f"Bearer {TOKEN}", None}
    assert server.tokens.count(None) == 1, "only MLflow's request goes without the token"
    assert stat.S_IMODE(Path("home/clusters.json").stat().st_mode) == 0o600


def test_requests_go_only_to_the_saved_address(rnowflow, server, monkeypatch):
    with serving() as elsewhere:
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            monkeypatch.setenv(name, elsewhere.address)
        server.redirect_to = elsewhere.address
        assert "answered 307" in rnowflow("run", status=1).err
        assert "answered 307" in rnowflow("status").err
    assert (server.tokens, elsewhere.tokens) == ([f"Bearer {TOKEN}"] * 2, [])


def test_detach_returns_at_the_started_event_whatever_the_messages_say(rnowflow, server):
    server.training_log = "any words\n" + event_line("started", {"id": "x", "state": "running", "dir": "/there"})
    result = rnowflow("run", "--detach", "--json", "seed=3")
    (job,) = server.jobs.values()
    run_id = job["metadata"]["rnowflow_run"]
    assert result.json == {"id": run_id, "state": "running", "dir": "/there", "cluster": "team"}
    assert "any words" in result.err
    assert "rnowflow event" not in result.err
    assert shlex.split(job["entrypoint"])[-2:] == ["--json", "seed=3"]
    assert {".env", "config.yml"} <= set(server.package.namelist())


@pytest.mark.parametrize(("status", "document"), [(0, {"state": "finished"}), (2, {"ok": False, "problems": []})])
def test_json_prints_the_document_of_the_cluster(status, document, rnowflow, server):
    server.training_log, server.exit_code = "some output\n" + event_line("result", document), status
    assert rnowflow("run", "--json", status=status).json == document | {"cluster": "team"}


def test_a_run_without_a_folder_is_described_and_stopped_through_its_job(rnowflow, server):
    server.training_log = "a line\n" + event_line("started", {"id": "first-job"})
    run_id = rnowflow("-m", "seed=0,1", "--detach").out.strip()
    server.answer = {"status": 2, "err": "a refusal\n", "run_found": False}
    assert [(run["id"], run["state"]) for run in rnowflow("status", "--json").json] == [(run_id, "submitted")]
    assert rnowflow("status", "last", "--json").json["state"] == "submitted"
    assert rnowflow("logs", "last").out == "a line\n"
    assert "told to stop" in rnowflow("stop", "last").out

    server.answer["run_found"] = True
    assert rnowflow("stop", "last", status=2).err == "a refusal\n"
    assert len(server.stopped) == 1


def test_the_head_says_whether_it_found_the_run():
    answer = head.ask("status", "no-such-run")
    assert (answer.status, answer.run_found, answer.version) == (2, False, __version__)


@pytest.mark.slow
def test_status_lists_a_cluster_without_importing_ray(server):
    script = "import sys; from rnowflow.cli import run; sys.exit(run(['status']) or 'ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    assert server.jobs


@pytest.fixture
def two_clusters():
    """Two saved clusters, neither of which answers."""
    saved = [{"name": name, "address": NO_SERVER, "token": f"token-of-{name}"} for name in ("east", "west")]
    Path("home").mkdir()
    Path("home/clusters.json").write_text(json.dumps({"selected": "east", "clusters": saved}))


@pytest.mark.usefixtures("two_clusters")
def test_orgs_selects_and_logout_forgets(rnowflow):
    def selection(*arguments):
        return [(cluster["name"], cluster["selected"]) for cluster in rnowflow("orgs", *arguments, "--json").json]

    assert selection("west") == [("east", False), ("west", True)]
    assert "did you mean 'east'" in rnowflow("orgs", "eats", status=2).err
    assert "Logged out of west" in rnowflow("logout").out
    assert "token-of-west" not in Path("home/clusters.json").read_text()
    assert selection() == [("east", False)]
    rnowflow("logout", "--all")
    assert "No saved clusters" in rnowflow("orgs").out


@pytest.mark.usefixtures("two_clusters")
def test_a_cluster_that_is_down_does_not_stand_in_the_way_of_local_work(rnowflow, project):
    assert "there is no run 'last'" in rnowflow("stop", "last", status=2).err
    assert "can't be reached" in rnowflow("-d", project, status=1).err
    rnowflow("-d", project, "--local", "trainer.max_steps=1")
    listed = rnowflow("status", "--json")
    assert [(run["state"], run["cluster"]) for run in listed.json] == [("finished", None)]
    assert "The runs on east are not listed" in listed.err
    assert rnowflow("status", "last", "--json").json["step"] == 1


@pytest.mark.parametrize(
    "address", ["", "head:8265", "ray://head:10001", "http://", "http://head:port", NO_SERVER]
)
def test_a_bad_address_is_refused(address, rnowflow):
    assert "http://HOST:8265" in rnowflow("login", address, status=2).err
    assert not Path("home/clusters.json").exists()
