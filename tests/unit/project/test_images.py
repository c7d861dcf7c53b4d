"""The images that rows name: their shapes, their faults, and their download."""

import base64
import copy
import os
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rnowflow.project import images
from rnowflow.project.images import image_fault, inline_images
from tests.support.pictures import data_url, encoded, image_part, noise

PNG = encoded(noise())
CANONICAL = image_part(data_url(PNG))


def inlined(part, folder):
    return inline_images([{"role": "user", "content": [part]}], folder)[0]["content"][0]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "project"
    (folder / "images").mkdir(parents=True)
    (folder / "images/a cat.png").write_bytes(PNG)
    (folder / "drawing.svg").write_text("<svg/>")
    os.mkfifo(folder / "pipe")
    return folder


@pytest.mark.parametrize(
    "part",
    [
        CANONICAL,
        image_part("images/a cat.png"),
        image_part(data_url(PNG, "jpeg")),
        image_part("data:image/png;base64," + base64.encodebytes(PNG).decode()),
        image_part("data:image/png;base64," + base64.urlsafe_b64encode(PNG).decode().rstrip("=")),
        {"type": "image_url", "image_url": "images/a cat.png"},
        {"type": "image", "image": "./images/a cat.png", "text": None},
        {"type": "image", "image": None, "url": data_url(PNG)},
        {"type": "image", "path": "images/a cat.png"},
        {"type": "input_image", "image_url": data_url(PNG), "detail": "auto"},
    ],
)
def test_every_shape_becomes_the_canonical_part(part, folder):
    assert image_fault(part, folder) is None
    assert inlined(part, folder) == CANONICAL


def test_a_path_may_be_absolute_or_a_file_url(folder, tmp_path):
    file = folder / "images/a cat.png"
    assert inlined(image_part(str(file)), tmp_path) == inlined(image_part(file.as_uri()), tmp_path) == CANONICAL


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp", "gif", "bmp"])
def test_the_format_is_told_from_the_content(kind, folder):
    (folder / "picture").write_bytes(data := encoded(noise(), kind))
    assert inlined(image_part("picture"), folder) == image_part(data_url(data, kind))


def test_text_and_the_rows_own_messages_stay_as_they_are(folder):
    text = {"type": "text", "text": "What is it?"}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
        {"role": "tool", "tool_call_id": "1", "content": [image_part("images/a cat.png"), text]},
    ]
    before = copy.deepcopy(messages)
    assert inline_images(messages, folder) == [*before[:2], {**before[2], "content": [CANONICAL, text]}]
    assert messages == before


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "input_audio"}, "'input_audio' is not supported"),
        ({"type": "image"}, "names no image"),
        ({"type": "image_url", "image_url": {"url": 3}}, "names no image"),
        ({"type": "image", "image": "images/a cat.png", "max_pixels": 100}, "max_pixels"),
        (image_part("images/dog.png"), "'images/dog.png' is not a file"),
        (image_part("images"), "is not a file"),
        (image_part("pipe"), "is not a file"),
        (image_part("a\0b"), "is not a file"),
        (image_part(base64.b64encode(PNG).decode()), "is not a file"),
        (image_part("drawing.svg"), "is not a PNG"),
        (image_part(data_url(b"<html>not found</html>")), "is not a PNG"),
        (image_part("data:image/png,raw"), "not base64"),
        (image_part("data:image/png;base64,b'iVBORw0KGgo'"), "not base64"),
        (image_part("s3://bucket/cat.png"), "can't be fetched"),
        (image_part("http:///cat.png"), "can't be fetched"),
    ],
)
def test_a_fault_is_found_by_the_check_and_by_the_reading(part, cause, folder):
    found, fix = image_fault(part, folder)
    assert cause in found
    assert len(found) < 200
    with pytest.raises(ValueError, match=cause) as raised:
        inlined(part, folder)
    assert fix in str(raised.value)


@pytest.mark.parametrize("source", ["images/a cat.png", data_url(PNG)], ids=["file", "data"])
def test_an_image_of_too_many_bytes_is_a_fault(source, folder, monkeypatch):
    monkeypatch.setattr(images, "MAX_BYTES", len(PNG) - 1)
    assert "is larger than" in image_fault(image_part(source), folder)[0]


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        route = self.path.partition("?")[0]
        redirects = {"/moved": "/a%20cat.png", "/away": f"http://localhost:{self.server.server_port}/a%20cat.png"}
        redirects["/loop"] = "/loop"
        self.send_response(302 if route in redirects else 404 if route == "/missing" else 200)
        if route in redirects:
            self.send_header("Location", redirects[route])
        if route == "/cut":
            self.send_header("Content-Length", str(2 * len(PNG)))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(b"<html>" if route == "/page" else PNG)
            while route in ("/endless", "/slow"):
                self.wfile.write(bytes(2**20 if route == "/endless" else 1))
                time.sleep(0.01 * (route == "/slow"))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("route", ["/a cat.png", "/moved"])
def test_a_url_is_fetched_when_it_is_needed_and_not_by_the_check(route, host, folder):
    assert image_fault(image_part(host.url + route), folder) is None
    assert not host.asked
    assert inlined(image_part(host.url + route), folder) == CANONICAL
    assert host.asked[-1] == "/a%20cat.png"


@pytest.mark.parametrize(
    ("route", "cause"),
    [
        ("/missing", "answered 404"),
        ("/page", "is not a PNG"),
        ("/cut", "broke off"),
        ("/endless", "larger than 20 MiB"),
        ("/slow", "more than 0.2 s"),
        ("/away", "redirects to http://localhost"),
    ],
)
def test_a_bad_download_is_an_error_that_hides_the_urls_key(route, cause, host, folder, monkeypatch):
    if route == "/slow":
        monkeypatch.setattr(images, "DOWNLOAD_SECONDS", 0.2)
    with pytest.raises(ValueError, match=cause) as raised:
        inlined(image_part(f"{host.url}{route}?key=hunter2"), folder)
    assert "hunter2" not in str(raised.value)
    assert len(host.asked) == 1


def test_a_loop_of_redirects_and_a_user_name_are_errors(host, folder):
    with pytest.raises(ValueError, match="user name in the URL"):
        inlined(image_part(host.url.replace("//", "//me:hunter2@")), folder)
    assert not host.asked
    with pytest.raises(ValueError, match="redirects more than 10 times"):
        inlined(image_part(f"{host.url}/loop"), folder)
