"""The sandbox interface's contract, tested against the real Docker engine and the real bubblewrap."""

import asyncio
import base64
import io
import json
import os
import subprocess
import sys
import threading
import time
import uuid
import zipfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from rnowflow.api import BoxOptions, Refused, Unavailable
from rnowflow_plugins.sandboxes.bubblewrap import Bubblewrap
from rnowflow_plugins.sandboxes.docker import Docker
from tests.support.sandboxes import containers_with, docker_api, output, serving, started

pytestmark = [pytest.mark.docker, pytest.mark.anyio]

ECHO = "import sys\nfor line in sys.stdin: print(line, end='', flush=True)"
SERVER = """
import socket
server = socket.create_server(("127.0.0.1", 8000))
print("listening", flush=True)
while True:
    with server.accept()[0] as client:
        while data := client.recv(65536):
            client.sendall(data)
"""
COMMANDS = """
import glob, json
print(json.dumps([open(file).read().split("\\0")[:-1] for file in glob.glob("/proc/[0-9]*/cmdline")]))
"""


@dataclass
class Backend:
    """A sandbox backend under test, with the marks by which this test's boxes are found from outside."""

    sandbox: type
    image: str
    folder: Path
    mark: str

    @property
    def environment(self):
        return {"MARK": self.mark}

    def live_boxes(self):
        """Return this test's containers or bwrap processes."""
        if self.sandbox is Docker:
            return containers_with(f"MARK={self.mark}")
        processes = psutil.process_iter(["name", "cmdline"])
        matching = [
            process
            for process in processes
            if str(self.folder / "home") in " ".join(process.info["cmdline"] or [])
        ]
        return [process for process in matching if process.info["name"] == "bwrap"]

    def destroy_boxes(self):
        for box in self.live_boxes():
            if self.sandbox is Docker:
                with docker_api() as api:
                    api.remove_container(box, force=True)
            else:
                box.kill()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=[(Docker, "docker_image"), (Bubblewrap, "bubblewrap")], ids=["docker", "bubblewrap"])
def backend(request, tmp_path):
    sandbox, image = request.param
    (tmp_path / "project").mkdir()
    return Backend(sandbox, request.getfixturevalue(image), tmp_path, uuid.uuid4().hex)


@pytest.fixture
async def provider(backend):
    async with started(backend.sandbox(), backend.folder) as provider:
        await provider.prepare(backend.image, needs_python=True)
        yield provider
    assert not backend.live_boxes()


@pytest.fixture
async def box(provider, backend):
    return await provider.create(backend.image, backend.environment)


async def test_lines_make_the_round_trip_quickly(box):
    process = await box.python(["-c", ECHO])
    times = []
    for line in [b"x" * 900_000 + b"\n", *(b"%d\n" % number for number in range(100))]:
        start = time.perf_counter()
        await process.write(line)
        assert await process.stdout.readline() == line
        times.append(time.perf_counter() - start)
    assert sorted(times)[50] < 0.01


async def test_files_last_within_a_box_and_reach_no_other(provider, backend, box):
    await output(box, "open('note', 'w').write('a'); open('/tmp/note', 'w').write('a')")
    check_notes = "import os; print(os.path.exists('note'), os.path.exists('/tmp/note'))"
    assert await output(box, check_notes) == "True True"
    assert await output(await provider.create(backend.image, backend.environment), check_notes) == "False False"


async def test_a_box_has_nothing_of_the_host(backend):
    os.environ["HOST_ONLY"] = "1"
    (secret := backend.folder / "project/.env").write_text("KEY=1")
    with serving(lambda request: (200, "text/plain", b"")) as port:
        async with started(backend.sandbox(), backend.folder) as provider:
            box = await provider.create(backend.image, {"GIVEN": "a b\n=é"})
            code = f"""
                import json, os, socket
                print(json.dumps(dict(
                    environment=dict(os.environ),
                    files=[path for path in {[str(secret), __file__]} if os.path.exists(path)],
                    reached=socket.socket().connect_ex(("127.0.0.1", {port})) == 0,
                    status=dict(line.split(":\\t") for line in open("/proc/self/status").read().splitlines()),
                )))
            """
            seen = json.loads(await output(box, code))
    assert seen["environment"]["GIVEN"] == "a b\n=é"
    assert not {"HOST_ONLY", "GUEST", "RNOWFLOW_HOME"} & seen["environment"].keys()
    assert not seen["files"]
    assert not seen["reached"]
    expected_capabilities = 0x800405FB if backend.sandbox is Docker else 0
    assert int(seen["status"]["CapBnd"], 16) == expected_capabilities
    assert seen["status"]["NoNewPrivs"] == "1"


async def test_bubblewrap_shares_the_network_when_asked(bubblewrap, tmp_path, caplog):
    with serving(lambda request: (200, "text/plain", b"hello")) as port:
        async with started(Bubblewrap(), tmp_path, network=True) as provider:
            fetch = f"import urllib.request as r; print(r.urlopen('http://127.0.0.1:{port}').read())"
            assert await output(await provider.create(bubblewrap, {}), fetch) == "b'hello'"
    assert caplog.text.count("share this machine's network") == 1


async def test_docker_joins_the_bridge_when_asked_or_says_that_there_is_none(docker_image, tmp_path):
    async def interfaces():
        async with started(Docker(), tmp_path, network=True) as provider:
            return await output(await provider.create(docker_image, {}), "print(open('/proc/net/dev').read())")

    with docker_api() as api:
        has_bridge = any(network["Name"] == "bridge" for network in api.networks())
    if has_bridge:
        assert "eth0" in await interfaces()
    else:
        with pytest.raises(Refused, match="has no network 'bridge'"):
            await interfaces()


async def test_killing_ends_all_descendants_and_nothing_else(box):
    bystander = await box.python(["-c", ECHO])
    code = """if True:
        import signal, subprocess
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "601"])
        subprocess.run("env -i setsid sleep 602 &", shell=True)
        print("started", flush=True)
        while True: pass
    """
    process = await box.python(["-c", code])
    assert await process.stdout.readline() == b"started\n"
    await process.write(b"never read" * 100_000)
    running = json.loads(await output(box, COMMANDS))
    assert ["sleep", "601"] in running
    assert ["sleep", "602"] in running

    await process.kill()
    await process.kill()
    running = json.loads(await output(box, COMMANDS))
    assert not [command for command in running if not command or command[-1] in ("601", "602", code)]
    assert await process.stdout.read() == b""
    with pytest.raises(ConnectionError):
        await process.write(b"more")
    await bystander.write(b"still here\n")
    assert await bystander.stdout.readline() == b"still here\n"


async def test_a_crash_ends_the_output_and_is_told_from_a_lost_box(box, backend):
    crash = "import os, subprocess; subprocess.Popen(['sleep', '600']); os.write(2, b'last words'); os.abort()"
    process = await box.python(["-c", crash])
    assert await asyncio.wait_for(process.stdout.read(), 30) == b""
    assert process.stderr_tail() == "last words\nKilled by signal 6\n"
    assert await box.alive()
    assert box.interruption is None

    process = await box.python(["-c", ECHO])
    destroying = asyncio.create_task(asyncio.to_thread(backend.destroy_boxes))
    assert await asyncio.wait_for(process.stdout.read(), 30) == b""
    assert not await box.alive()
    await destroying
    assert "kill" in box.interruption
    with pytest.raises(Unavailable):
        await box.python(["-c", ECHO])
    with pytest.raises(Unavailable):
        await box.connect(8000)
    await process.kill()
    await box.close()


async def test_floods_are_bounded_and_block_neither_killing_nor_closing(box, backend):
    flood = "import os\nos.write(2, b'e' * 3_000_000 + b'end')\nwhile True: os.write(1, b'o' * 65536)"
    killed, closed = await box.python(["-c", flood]), await box.python(["-c", flood])
    for process in (killed, closed):
        with pytest.raises(asyncio.LimitOverrunError):
            await process.stdout.readuntil()
    await asyncio.sleep(0.5)
    await asyncio.wait_for(killed.kill(), 20)
    assert await box.alive()
    await asyncio.wait_for(box.close(), 20)
    assert not backend.live_boxes()
    for process in (killed, closed):
        assert len(await process.stdout.read()) < 3 * 2**20
        assert process.stderr_tail() == "e" * 4093 + "end"


async def test_a_port_is_reached_without_a_network(box):
    with pytest.raises(ConnectionRefusedError):
        await box.connect(8000)
    server = await box.python(["-c", SERVER])
    await server.stdout.readline()
    for data in (os.urandom(300_000), b"again"):
        reader, writer = await box.connect(8000)
        writer.write(data)
        assert await reader.readexactly(len(data)) == data
        writer.close()
        await writer.wait_closed()
    reader, writer = await box.connect(8000)
    await server.kill()
    assert await asyncio.wait_for(reader.read(), 30) == b""


async def test_each_limit_holds_or_is_warned_of_once(backend, caplog):
    attempts = {
        "file_mb": "open('big', 'wb', 0).truncate(3 * 2**20)",
        "memory_mb": "data = b'x' * 200 * 2**20",
        "processes": "import subprocess; [subprocess.Popen(['sleep', '60']) for _ in range(40)]",
    }
    async with started(backend.sandbox(memory_mb=128, processes=32, file_mb=2), backend.folder) as provider:
        box = await provider.create(backend.image, {})
        for key, attempt in attempts.items():
            process = await box.python(["-c", f"{attempt}; print('exceeded')"])
            exceeded = await process.stdout.read() == b"exceeded\n"
            assert caplog.text.count(f"can't enforce sandbox.{key}") == int(exceeded), key
        assert await box.alive()


FILLERS = {
    "files": "for n in range(20): open(f'/tmp/{n}', 'wb').write(bytes(2**20))",
    "deleted files": "kept = [tempfile.TemporaryFile() for _ in range(20)]; [f.write(bytes(2**20)) for f in kept]",
    "empty files": "for n in range(3000): open(f'/tmp/{n}', 'w').close()",
}


async def test_a_box_that_fills_its_disk_is_removed_and_its_neighbour_stays(backend):
    async def fill(filler):
        box = await provider.create(backend.image, backend.environment)
        code = f"import tempfile, time\ntry:\n    {filler}\nfinally: time.sleep(600)"
        await asyncio.wait_for((await box.python(["-c", code])).stdout.read(), 60)
        assert "sandbox.disk_mb is 8" in await box.overflow()
        await box.removed

    async with started(backend.sandbox(disk_mb=8), backend.folder) as provider:
        neighbour = await provider.create(backend.image, {})
        reserve = """
            import os, subprocess
            print(subprocess.run(["fallocate", "-l1M", "/tmp/a"], capture_output=True).returncode)
            os.posix_fallocate(os.open("/tmp/b", os.O_RDWR | os.O_CREAT), 0, 2**20)
        """
        assert await output(neighbour, reserve) == "1"
        before = backend.live_boxes()
        await asyncio.gather(*map(fill, FILLERS.values()))
        assert backend.live_boxes() == before
        assert (await neighbour.overflow(), await neighbour.alive()) == (None, True)


async def test_boxes_cost_no_thread_and_leave_no_descriptor(provider, backend):
    async def use():
        box = await provider.create(backend.image, backend.environment)
        await box.python(["-c", ECHO])
        return box

    def descriptors():  # the SDK keeps idle connections to the engine, up to a bound
        return psutil.Process().num_fds() if backend.sandbox is Bubblewrap else 0

    def threads():
        return {thread for thread in threading.enumerate() if not thread.name.startswith("rnowflow-docker")}

    files_before, threads_before = descriptors(), threads()
    boxes = await asyncio.gather(*(use() for _ in range(4)))
    assert threads() <= threads_before
    await asyncio.gather(*(box.close() for box in boxes * 2))
    await asyncio.sleep(0.05)
    assert not backend.live_boxes()
    assert descriptors() <= files_before
    assert not await boxes[0].alive()


async def test_a_cancelled_creation_leaves_nothing(provider, backend):
    cancelled = 0
    for delay in (0, 0.002, 0.01, 0.05, 0.15):
        creating = asyncio.create_task(provider.create(backend.image, backend.environment))
        await asyncio.sleep(delay)
        if creating.cancel():
            cancelled += 1
            with pytest.raises(asyncio.CancelledError):
                await creating
        else:
            await creating.result().close()
        assert not backend.live_boxes()
    assert cancelled >= 2


async def test_closing_the_provider_overtakes_a_creation(provider, backend):
    creating = asyncio.create_task(provider.create(backend.image, backend.environment))
    await asyncio.sleep(0)
    await provider.close()
    with pytest.raises(Unavailable):
        await creating
    assert not backend.live_boxes()
    with pytest.raises(Unavailable):
        await provider.create(backend.image, {})


OWNER = """
import asyncio, sys
from pathlib import Path
from rnowflow.api import BoxOptions
from {module} import {name} as Sandbox

async def main(folder, image, mark):
    provider = await Sandbox().start(BoxOptions(project=Path(folder, "project"), home=Path(folder, "home")))
    box = await provider.create(image, dict(MARK=mark))
    await box.python(["-c", "import time; time.sleep(600)"])
    creating = asyncio.create_task(provider.create(image, dict(MARK=mark)))
    await asyncio.sleep(0.02)
    print("ready", flush=True)
    await asyncio.sleep(600)

asyncio.run(main(*sys.argv[1:]))
"""


def start_owner(backend):
    script = OWNER.format(module=backend.sandbox.__module__, name=backend.sandbox.__name__)
    owner = subprocess.Popen(
        [sys.executable, "-c", script, backend.folder, backend.image, backend.mark], stdout=subprocess.PIPE
    )
    with owner.stdout:
        assert owner.stdout.readline() == b"ready\n"
    assert backend.live_boxes()
    return owner


async def test_a_killed_owner_takes_its_boxes_along_and_no_others(backend):
    (elsewhere := backend.folder / "other").mkdir()
    async with started(backend.sandbox(), elsewhere) as other_run:
        other_box = await other_run.create(backend.image, {})
        owner = start_owner(backend)
        children = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
        owner.wait()
        async with asyncio.timeout(30):
            while any(map(is_running, children)):
                await asyncio.sleep(0.1)
        assert not backend.live_boxes()
        assert await other_box.alive()


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_the_next_run_removes_what_a_power_cut_left(docker_image, tmp_path):
    (tmp_path / "project").mkdir()
    backend = Backend(Docker, docker_image, tmp_path, uuid.uuid4().hex)
    async with started(Docker(), tmp_path) as live_run:
        live_box = await live_run.create(docker_image, {})
        owner = start_owner(backend)
        async with asyncio.timeout(30):
            while len(backend.live_boxes()) < 2:
                await asyncio.sleep(0.1)
        for process in (*psutil.Process(owner.pid).children(), owner):
            process.kill()
        owner.wait()
        async with started(Docker(), tmp_path):
            assert not backend.live_boxes()
        assert await live_box.alive()


def wheel(name, text):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(f"{name}.py", f"TEXT = {text!r}\ndef main(): print(TEXT)")
        archive.writestr(f"{name}-1.dist-info/entry_points.txt", f"[console_scripts]\n{name} = {name}:main")
        archive.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        archive.writestr(
            f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(f"{name}-1.dist-info/RECORD", "")
    return data.getvalue()


@pytest.fixture
def index(backend):
    """A package index that needs a password and has one package. Yields the paths that were requested."""
    requested_paths = []

    def respond(request):
        requested_paths.append(request.path)
        if request.headers["Authorization"] != f"Basic {base64.b64encode(b'me:index-password').decode()}":
            return 401, "text/plain", b""
        if request.path == "/simple/greeting/":
            return 200, "text/html", b'<!DOCTYPE html><a href="greeting-1-py3-none-any.whl">greeting</a>'
        if request.path.endswith(".whl"):
            return 200, "application/zip", wheel("greeting", backend.mark)
        return 404, "text/plain", b""

    with serving(respond) as port:
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            del os.environ[name]
        url = f"http://me:index-password@127.0.0.1:{port}/simple"
        os.environ.update(PIP_CONFIG_FILE=os.devnull, PIP_INDEX_URL=url, UV_NO_CACHE="1", UV_NO_CONFIG="1")
        yield requested_paths


async def test_requirements_come_from_the_users_index_and_are_cached(backend, index):
    project = backend.folder / "project"
    (project / "requirements.txt").write_bytes("-r more.txt\r\n./own-1-py3-none-any.whl\r\n".encode("utf-16"))
    (project / "more.txt").write_text("greeting==1\n")
    (project / "own-1-py3-none-any.whl").write_bytes(wheel("own", backend.mark))
    for cached in (False, True):
        index.clear()
        async with started(backend.sandbox(), backend.folder) as provider:
            await provider.prepare(backend.image, needs_python=True)
            box = await provider.create(backend.image, backend.environment)
            code = "import greeting, os; os.system('own'); print(greeting.TEXT, os.environ)"
            printed = await output(box, code)
            assert printed.startswith(f"{backend.mark}\n{backend.mark}")
            assert "index-password" not in printed
            assert bool(index) != cached
            containers = backend.live_boxes()
            if backend.sandbox is Docker:
                with docker_api() as api:
                    derived = api.inspect_container(*containers)["Image"]
                    assert "index-password" not in repr([api.inspect_image(derived), api.history(derived)])
    if backend.sandbox is Docker:
        with docker_api() as api:
            api.remove_image(derived)


async def test_requirements_that_cannot_be_met_are_refused(backend, index):
    (backend.folder / "project/requirements.txt").write_text("greeting==2\n")
    with pytest.raises(
        Refused, match=r"(?s)requirements.txt: the requirements can't be installed.*greeting==2"
    ) as refusal:
        async with started(backend.sandbox(), backend.folder) as provider:
            await provider.prepare(backend.image, needs_python=True)
    assert "index-password" not in str(refusal.value)


async def test_bubblewrap_says_what_an_image_means_and_refuses_what_it_cannot_honour(bubblewrap, tmp_path, caplog):
    async with started(Bubblewrap(), tmp_path) as provider:
        for image in ("rnowflow/python", "python:3.12", "python:3.11"):
            await provider.prepare(image, needs_python=True)
        assert caplog.text.count("runs no images") == 1
        assert "python:3.12" in caplog.text
        for image, needs_python in (("local/sql", True), ("rnowflow/browser", True), ("some/server", False)):
            with pytest.raises(Refused, match=f"(?s){image}.*sandbox=docker"):
                await provider.prepare(image, needs_python=needs_python)


async def test_bubblewrap_shows_the_system_read_only_and_hides_a_project_inside_it(bubblewrap, tmp_path):
    inside = Path(json.__file__).parent.with_name("wsgiref")  # stands for /usr/src/app, and is only looked at
    provider = await Bubblewrap().start(BoxOptions(project=inside, home=tmp_path / "home"))
    code = f"""
        import os, sys
        print(os.listdir({str(inside)!r}))
        print([os.access(path, os.W_OK) for path in ("/", "/usr", "/dev", sys.prefix)])
    """
    assert await output(await provider.create(bubblewrap, {}), code) == "[]\n[False, False, False, False]"
    await provider.close()
