"""Fixtures and helpers for tests on real sandboxes. Mark the tests that use them `docker`."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from textwrap import dedent

import pytest
from filelock import FileLock

from rnowflow.api import BoxOptions
from rnowflow_plugins.sandboxes.docker import Docker

_ENVIRONMENT = dict(os.environ)


def skip_or_fail(reason):
    if os.environ.get("RNOWFLOW_REQUIRE_SANDBOXES"):
        pytest.fail(f"RNOWFLOW_REQUIRE_SANDBOXES is set, but {reason}", pytrace=False)
    pytest.skip(reason)


def docker_api():
    """Return a client of the real engine, even while an `EngineProxy` stands in for it."""
    import docker

    return closing(docker.from_env(environment=_ENVIRONMENT).api)


@pytest.fixture(scope="session")
def docker_image():
    """The name of a Debian image with Python and pip, on an engine that answers."""
    from docker.errors import DockerException, ImageNotFound

    image = os.environ.get("RNOWFLOW_TEST_IMAGE")
    try:
        with docker_api() as api:
            if image and api.inspect_image(image):
                return image
            reason = "RNOWFLOW_TEST_IMAGE names no image; set it to a Debian image with Python"
    except ImageNotFound:
        reason = f"the Docker engine doesn't have the image {image}"
    except (DockerException, OSError):
        reason = "no Docker engine answers"
    return skip_or_fail(reason)


@pytest.fixture(scope="session")
def browser_settings(docker_image, tmp_path_factory):
    """The `sandbox` settings with which rnowflow/browser has been built, once for all of pytest's processes."""
    settings = {"base_image": os.environ.get("RNOWFLOW_TEST_BROWSER", docker_image)}

    async def build():
        async with started(Docker(**settings), tmp_path_factory.mktemp("browser")) as provider:
            await provider.prepare("rnowflow/browser", needs_python=True)

    with FileLock(tmp_path_factory.getbasetemp().parent / "browser.lock"):
        asyncio.run(build())
    return settings


@pytest.fixture(scope="session")
def bubblewrap():
    """An image name for rows that run under bubblewrap. The test is skipped where bubblewrap doesn't work."""
    if not shutil.which("bwrap"):
        skip_or_fail("bubblewrap is not installed")
    trial = subprocess.run(
        ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"], capture_output=True, text=True
    )
    if trial.returncode:
        skip_or_fail(f"bubblewrap doesn't work here: {trial.stderr.strip()}")
    return "rnowflow/python"


def containers_with(variable):
    """Return the containers, running or not, that have this `NAME=value`, by which a test finds its own."""
    from docker.errors import NotFound

    matching = []
    with docker_api() as api:
        for container in api.containers(all=True, quiet=True, filters={"label": "rnowflow.owner"}):
            try:
                if variable in (api.inspect_container(container)["Config"]["Env"] or []):
                    matching.append(container["Id"])
            except NotFound:
                continue
    return matching


@asynccontextmanager
async def started(sandbox, folder, **options):
    """Start a provider for the project `folder/project`, and close it afterwards."""
    (folder / "project").mkdir(exist_ok=True)
    provider = await sandbox.start(BoxOptions(project=folder / "project", home=folder / "home", **options))
    try:
        yield provider
    finally:
        await provider.close()


async def output(box, code):
    """Run Python code in a box, and return what it prints. Any output on stderr fails the test."""
    process = await box.python(["-c", dedent(code)])
    printed = await asyncio.wait_for(process.stdout.read(), 60)
    assert not process.stderr_tail()
    return printed.decode().strip()


@contextmanager
def serving(respond):
    """Serve HTTP on loopback, and yield the port. `respond(request)` returns the status, content type and body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, content_type, body = respond(self)
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()


class EngineProxy:
    """A socket in front of the engine, so that a test can stage an outage without stopping a shared daemon."""

    def __enter__(self):
        with docker_api() as api:
            self._engine = getattr(api.get_adapter(api.base_url), "socket_path", None)
        if not self._engine:
            skip_or_fail("the Docker engine is not behind a Unix socket")
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")  # a socket's path must be short
        self._path, self._sockets = Path(self._folder.name, "docker.sock"), set()
        os.environ["DOCKER_HOST"] = f"unix://{self._path}"
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        self._folder.cleanup()

    def start(self):
        self._sockets.add(server := socket.create_server(str(self._path), family=socket.AF_UNIX))
        threading.Thread(target=self._accept, args=[server], daemon=True).start()

    def stop(self):
        self._path.unlink(missing_ok=True)
        for connection in list(self._sockets):
            self._sockets.discard(connection)
            with suppress(OSError), connection:
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self, server):
        with suppress(OSError):
            while True:
                client, engine = server.accept()[0], socket.socket(socket.AF_UNIX)
                self._sockets |= {client, engine}
                engine.connect(self._engine)
                for ends in ((client, engine), (engine, client)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)
