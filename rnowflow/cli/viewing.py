"""`ui`."""

import socket
import subprocess
import sys
import tempfile
import time
import webbrowser
from pathlib import Path

from rnowflow.cli import terminal
from rnowflow.errors import Failed, Refused
from rnowflow.project.load import load_settings, project_or_demo
from rnowflow.utils.home import home
from rnowflow.utils.processes import running

_HOST = "127.0.0.1"
_USUAL_PORTS = range(5000, 5100)
_TEXT_BROWSERS = ("lynx", "links", "elinks", "w3m", "www-browser")


def ui(folder: Path | None, overrides: list[str], named_port: int | None) -> int:
    settings = load_settings(project_or_demo(folder), overrides)
    port = next((one for one in ([named_port] if named_port else _USUAL_PORTS) if _is_free(one)), None)
    if port is None:
        raise Refused(f"port {named_port or _USUAL_PORTS[0]} is in use", "choose another --port")
    command = settings.tracker.viewer_command(home(), port)
    if command is None:
        raise Refused(f"the tracker {settings.config.tracker.name!r} has nothing to serve", "add tracker=mlflow")

    terminal.note("Starting ...")
    with tempfile.TemporaryFile() as said, running(command, stdout=said, stderr=subprocess.STDOUT) as server:
        while server.poll() is None and not _answers(port):
            time.sleep(0.2)
        if server.poll() is None:
            terminal.say(f"Open http://{_HOST}:{port} in a browser. Ctrl-C ends this.")
            _open_browser(f"http://{_HOST}:{port}")
        server.wait()
        said.seek(0)
        raise Failed(f"the tracker's server ended. It said:\n{said.read().decode(errors='replace')[-2000:]}")


def _is_free(port: int) -> bool:
    try:
        socket.create_server((_HOST, port)).close()
    except OSError:
        return False
    return True


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


def _open_browser(address: str) -> None:
    try:
        browser = webbrowser.get()
    except webbrowser.Error:
        return
    if sys.stdout.isatty() and getattr(browser, "name", "") not in _TEXT_BROWSERS:
        browser.open(address)
