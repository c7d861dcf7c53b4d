"""Drives headless Chromium over its DevTools pipe, with the standard library only.

page = Browser()
page.open("file:///workspace/index.html")
page.click(120, 40)
return page.screenshot()  # a tool's result that the model sees as an image
"""

from __future__ import annotations

import itertools
import json
import socket
import subprocess
import tempfile
import time
from typing import Any

_FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # Chromium's own sandbox needs privileges that the box has dropped
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--hide-scrollbars",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
_KEYS = {"Backspace": 8, "Tab": 9, "Enter": 13, "Escape": 27, "PageUp": 33, "PageDown": 34, "End": 35, "Home": 36}
_KEYS |= {"ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40, "Delete": 46}


class BrowserError(Exception):
    """A browser command failed, or Chromium has exited."""


class Browser:
    """A headless browser with one page. Keep it in a module-level variable to use it across tool calls."""

    def __init__(self, width: int = 1024, height: int = 768, timeout: float = 30) -> None:
        self._profile = tempfile.TemporaryDirectory()
        self._pipe, chromium_end = socket.socketpair()
        self._pipe.settimeout(timeout)
        self._timeout, self._ids, self._received = timeout, itertools.count(1), b""
        self._session: dict[str, str] = {}
        self._loading: set[str] = set()
        # Chromium reads commands from descriptor 3, and answers on 4.
        launcher = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&0 </dev/null', "sh"]
        with chromium_end:
            self._process = subprocess.Popen(
                [*launcher, *_FLAGS, f"--user-data-dir={self._profile.name}", "about:blank"],
                stdin=chromium_end,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", flatten=True, **target)
        self.send("Page.enable")
        self.send(
            "Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False
        )

    def open(self, url: str) -> None:
        if error := self.send("Page.navigate", url=url).get("errorText"):
            raise BrowserError(f"{url} can't be opened: {error}")
        self._wait_for_load()

    def click(self, x: float, y: float) -> None:
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)
        self._wait_for_load()

    def type(self, text: str) -> None:
        self.send("Input.insertText", text=text)

    def press(self, key: str) -> None:
        if key not in _KEYS:
            raise BrowserError(f"there is no key {key!r}; use one of: {', '.join(_KEYS)}")
        text = "\r" if key == "Enter" else ""
        for kind in ("keyDown", "keyUp"):
            self.send("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=_KEYS[key], text=text)
        self._wait_for_load()

    def evaluate(self, script: str) -> Any:
        response = self.send("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        if "exceptionDetails" in response:
            raise BrowserError(response["result"].get("description", "the script failed"))
        return response["result"].get("value")

    def screenshot(self) -> dict[str, Any]:
        image = {"data": self.send("Page.captureScreenshot", format="png")["data"], "format": "png"}
        return {"__vlm_image__": image, "text": self.evaluate("document.title")}

    def send(self, method: str, **parameters: Any) -> dict[str, Any]:
        """Send any DevTools protocol command, and return its result."""
        message_id = next(self._ids)
        command = {"id": message_id, "method": method, "params": parameters, **self._session}
        self._pipe.sendall(json.dumps(command).encode() + b"\0")
        while (message := self._receive()).get("id") != message_id:
            pass
        if "error" in message:
            raise BrowserError(f"{method}: {message['error']['message']}")
        return dict(message["result"])

    def close(self) -> None:
        self._pipe.close()  # Chromium exits when its pipe does
        self._process.wait(self._timeout)

    def _wait_for_load(self) -> None:
        """Wait until the frames that the last action began to load have finished loading."""
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            time.sleep(0.05)
            self.send("Browser.getVersion")  # the round trip reads any pending events
            if not self._loading:
                return
        raise BrowserError(f"the page is still loading after {self._timeout:g} s")

    def _receive(self) -> dict[str, Any]:
        while b"\0" not in self._received:
            if not (data := self._pipe.recv(2**20)):
                raise BrowserError("Chromium has exited")
            self._received += data
        text, _, self._received = self._received.partition(b"\0")
        message: dict[str, Any] = json.loads(text)
        event, details = message.get("method"), message.get("params", {})
        if event == "Page.frameStartedLoading":
            self._loading.add(details["frameId"])
        elif event in ("Page.frameStoppedLoading", "Page.frameDetached"):
            self._loading.discard(details["frameId"])
        elif event == "Page.javascriptDialogOpening":  # an open dialog would block the page forever
            accept = {"id": 0, "method": "Page.handleJavaScriptDialog", "params": {"accept": True}}
            self._pipe.sendall(json.dumps({**accept, **self._session}).encode() + b"\0")
        return message
