"""The `ui` command."""

import sys
from typing import Annotated

import typer
from typer import Option

from rnowflow.cli import terminal
from rnowflow.cli.commands.options import Folder, Overrides

app = typer.Typer()

_TEXT_BROWSERS = ("lynx", "links", "elinks", "w3m", "www-browser")


@app.command()
def ui(
    overrides: Overrides = None,
    folder: Folder = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: the first free port from 5000.")] = None,
) -> int:
    """Open the tracker's web pages, served to this machine only."""
    from rnowflow.workflows.viewer import serve_tracker

    serve_tracker(folder, overrides or [], port, on_ready=_open_in_browser)


def _open_in_browser(url: str) -> None:
    import webbrowser

    terminal.say(f"Open {url} in a browser. Ctrl-C stops the server.")
    try:
        browser = webbrowser.get()
    except webbrowser.Error:
        return
    if sys.stdout.isatty() and getattr(browser, "name", "") not in _TEXT_BROWSERS:
        browser.open(url)
