"""Images on the real Docker engine: building, caching, start and terminate scripts, and the shipped images."""

import asyncio
import base64
import io
import json
import logging
import uuid

import pytest
from PIL import Image

from rnowflow.api import Refused, Unavailable
from rnowflow_plugins.sandboxes.docker import Docker
from tests.support.sandboxes import containers_with, docker_api, output, serving, started

pytestmark = [pytest.mark.docker, pytest.mark.anyio]

NAME = f"test{uuid.uuid4().hex[:8]}"
LOCAL, DOCKERFILE = f"local/{NAME}", f"Dockerfile.{NAME}"
# Perl is in every Debian image, so this server runs where Python has been removed.
START = """#!/bin/sh
perl -MIO::Socket::INET -e '
    $server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8000", Listen => 5) or die;
    open(READY, ">/tmp/listening");
    while ($client = $server->accept) { print $client uc while <$client>; }' &
until [ -e /tmp/listening ]; do sleep 0.3; done
exec "$@"
"""
NO_PYTHON = "RUN rm -f /usr/bin/python* /usr/local/bin/python*"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def write(docker_image, tmp_path):
    """A function that writes the Dockerfile of LOCAL and other files. Images built from it are removed later."""

    def write(*steps, base=docker_image, **files):
        dockerfile = "\n".join([f"FROM {base}", *steps])
        for name, text in {DOCKERFILE: dockerfile, **files}.items():
            (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755 if text.startswith("#!") else 0o644)

    yield write
    with docker_api() as api:
        for image in api.images(f"rnowflow-local-{NAME}*"):
            for tag in image["RepoTags"]:
                if NAME in tag:
                    api.remove_image(tag)


async def shout(box):
    reader, writer = await box.connect(8000)
    writer.write(b"hello\n")
    answer = await reader.readline()
    writer.close()
    return answer


async def test_a_local_image_is_rebuilt_only_when_what_it_copies_changes(write, tmp_path, caplog):
    async def contents():
        caplog.clear()
        async with started(Docker(), tmp_path) as provider:
            box = await provider.create(LOCAL, {})
            listing = await output(
                box, "import os; os.chdir('/app'); print(*sorted(os.listdir()), open('page.txt').read())"
            )
        return listing, "Building" in caplog.text

    caplog.set_level(logging.INFO)
    private = dict.fromkeys([".env", ".netrc", "rewards.py", "train.jsonl", "runs/a/run.json"], "private")
    write("COPY . /app", **private, **{"page.txt": "one"})
    assert await contents() == (f"{DOCKERFILE} page.txt one", True)
    write("COPY . /app", **{"runs/b/run.json": "{}", "rollouts/1.json": "{}", "rewards.py": "new"})
    assert await contents() == (f"{DOCKERFILE} page.txt one", False)
    write("COPY . /app", **{"page.txt": "two"})
    assert await contents() == (f"{DOCKERFILE} page.txt two", True)


async def test_images_that_cannot_be_built_or_pulled_are_refused(write, tmp_path):
    write("RUN echo the reason | tr a-z A-Z; exit 3", **{"Dockerfile.loop": "FROM local/loop"})
    with serving(lambda request: (404, "text/plain", b"")) as registry:
        refusals = {
            LOCAL: rf"(?s){DOCKERFILE}: the image can't be built.*THE REASON.*code: 3",
            "local/absent": rf"(?s)Dockerfile.absent, which is missing.*{DOCKERFILE}",
            "local/loop": "built on itself",
            "rnowflow/ruby": "rnowflow/browser, rnowflow/python",
            f"127.0.0.1:{registry}/absent": "absent' can't be pulled",
        }
        async with started(Docker(), tmp_path) as provider:
            for image, message in refusals.items():
                with pytest.raises(Refused, match=message):
                    await provider.prepare(image, needs_python=False)


async def test_the_start_script_is_waited_for_and_its_server_survives_a_kill(write, tmp_path):
    write("COPY start.sh /", **{"start.sh": START})
    async with started(Docker(), tmp_path) as provider:
        box = await provider.create(LOCAL, {})
        assert await shout(box) == b"HELLO\n"
        await (await box.python(["-c", "input()"])).kill()
        assert await shout(box) == b"HELLO\n"


async def test_a_start_script_that_fails_or_never_execs_is_explained(write, tmp_path, caplog):
    write("COPY start.sh /", **{"start.sh": 'echo "mode: $MODE"; [ $MODE = fail ] && exit 1; sleep 600'})
    async with started(Docker(start_timeout=1.5), tmp_path) as provider:
        with pytest.raises(Unavailable, match=r"(?s)/start.sh .* exited.*mode: fail"):
            await provider.create(LOCAL, {"MODE": "fail"})
        for _ in range(2):
            assert await (await provider.create(LOCAL, {"MODE": "stay"})).alive()
    assert caplog.text.count("every box waits out") == 1


@pytest.mark.parametrize("folder", ["/", "/app/"])
async def test_the_terminate_script_runs_once_and_for_a_bounded_time(write, tmp_path, folder):
    write(f"COPY terminate.sh {folder}", **{"terminate.sh": "#!/bin/sh\necho ending >/tmp/pipe; sleep 600"})
    listen = "import os\nos.mkfifo('/tmp/pipe')\nprint(flush=True)\nwhile True: os.system('cat /tmp/pipe')"
    mark = uuid.uuid4().hex
    async with started(Docker(terminate_timeout=2), tmp_path) as provider:
        box = await provider.create(LOCAL, {"MARK": mark})
        listener = await box.python(["-c", listen])
        await listener.stdout.readline()
        await asyncio.wait_for(asyncio.gather(box.close(), box.close()), 30)
        assert not containers_with(f"MARK={mark}")
    assert await listener.stdout.read() == b"ending\n"


async def test_a_server_is_reached_in_an_image_without_python(write, tmp_path):
    write(NO_PYTHON, "COPY start.sh /", **{"start.sh": START, "requirements.txt": "not needed here"})
    (tmp_path / f"project/{DOCKERFILE}-bare").write_text(f"FROM {LOCAL}\nRUN rm -f /bin/bash /bin/nc")
    async with started(Docker(), tmp_path) as provider:
        for image in (LOCAL, f"{LOCAL}-bare"):
            await provider.prepare(image, needs_python=False)
        box = await provider.create(LOCAL, {})
        assert [await shout(box), await shout(box)] == [b"HELLO\n"] * 2
        with pytest.raises(ConnectionRefusedError):
            await box.connect(8001)
        with pytest.raises(Refused, match=r"has no Python 3\.9"):
            await provider.prepare(LOCAL, needs_python=True)
        with pytest.raises(Refused, match="no python3, bash or nc"):
            await (await provider.create(f"{LOCAL}-bare", {})).connect(8000)


async def test_the_engine_is_asked_for_every_restriction(docker_image, tmp_path):
    mark = uuid.uuid4().hex
    async with started(Docker(capabilities=("NET_RAW",)), tmp_path) as provider:
        box = await provider.create(docker_image, {"MARK": mark})
        with docker_api() as api:
            container = api.inspect_container(*containers_with(f"MARK={mark}"))
        assert "CapBnd:\t00000000800425fb" in await output(box, "print(open('/proc/self/status').read())")
    settings = container["HostConfig"]
    assert (settings["NetworkMode"], settings["Init"], container["Mounts"]) == ("none", True, [])
    assert settings["LogConfig"]["Config"]["max-size"] == "1m"


async def test_root_works_in_another_users_folder_as_under_docker_run(write, tmp_path):
    write("RUN useradd app && install -d -o app -m 700 /app", "WORKDIR /app", "USER root")
    code = """
        import os, shutil, subprocess
        open("file", "w"); shutil.chown("file", "app"); os.chmod("file", 0o600)
        print(os.getcwd(), subprocess.check_output(["su", "app", "-c", "whoami"], text=True))
    """
    async with started(Docker(), tmp_path) as provider:
        assert await output(await provider.create(LOCAL, {}), code) == "/app app"


async def test_a_remote_engines_layer_volumes_and_number_of_files_add_up(write, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    write("VOLUME /data")
    async with started(Docker(disk_mb=8), tmp_path) as provider:
        box = await provider.create(LOCAL, {})
        code = """if True:  # about 3 MiB each
            for path in ("/data/a", "/tmp/a"): open(path, "wb").write(bytes(3 * 2**20))
            for number in range(750): open(f"/tmp/{number}", "w")
        """
        await (await box.python(["-c", code])).stdout.read()
        assert "sandbox.disk_mb is 8" in await box.overflow()


async def test_a_missing_or_disabled_network_is_refused(docker_image, tmp_path):
    for network, message in ((True, "has no network 'absent'"), (False, "sandbox.network=true")):
        with pytest.raises(Refused, match=message):
            async with started(Docker(network_name="absent"), tmp_path, network=network):
                pass


async def test_the_python_image_is_built_here_and_can_be_built_on(docker_image, write, tmp_path):
    write("ENV EXTENDED=yes", base="rnowflow/python")
    code = "import os; open('file', 'w'); print(os.getuid() > 0, os.getcwd(), os.environ.get('EXTENDED'))"
    async with started(Docker(base_image=docker_image), tmp_path) as provider:
        assert await output(await provider.create("rnowflow/python", {}), code) == "True /workspace None"
        assert await output(await provider.create(LOCAL, {}), code) == "True /workspace yes"


async def test_the_browser_image_clicks_types_and_takes_a_screenshot(browser_settings, tmp_path):
    code = """
        import json, pathlib
        from browser import Browser
        pathlib.Path("first.html").write_text('<form action="second.html"><input name="q" style="height: 99px">')
        pathlib.Path("second.html").write_text('<title>Found</title><body style="background: #f00">Found it')
        page = Browser(width=320, height=200)
        page.open("file:///workspace/first.html")
        page.click(50, 50)
        page.type("tea")
        page.press("Enter")
        print(json.dumps([page.evaluate("location.search"), page.screenshot()]))
        page.close()
    """
    async with started(Docker(**browser_settings), tmp_path) as provider:
        query, shot = json.loads(await output(await provider.create("rnowflow/browser", {}), code))
    picture = Image.open(io.BytesIO(base64.b64decode(shot["__vlm_image__"]["data"]))).convert("RGB")
    assert (query, shot["text"]) == ("?q=tea", "Found")
    assert (picture.size, picture.getpixel((300, 180))) == ((320, 200), (255, 0, 0))
