"""Looks into an image."""

import logging
import shlex
from dataclasses import dataclass
from typing import Any

from rnowflow.api import Refused, Unavailable
from rnowflow_plugins.sandboxes.docker.container import Container

log = logging.getLogger(__name__)

_PYTHON_PROBE = """
import os, sys, sysconfig
print("version=%d.%d.%d" % sys.version_info[:3])
print("machine=" + os.uname()[4])
print("site=" + sysconfig.get_path("purelib"))
print("glibc=" + os.confstr("CS_GNU_LIBC_VERSION").split()[1])
"""
_PROBE = f"""
python=$(command -v python3 || command -v python)
echo "python=$python"
"$python" -c {shlex.quote(_PYTHON_PROBE)}
for name in bash nc sleep; do echo "$name=$(command -v $name)"; done
script() {{ [ -f $2 ] && if [ -x $2 ]; then echo "$1=$2"; else echo "$1=$(command -v bash || echo sh) $2"; fi; }}
script start /start.sh
script terminate /terminate.sh || script terminate /app/terminate.sh
[ -w . ] && echo writable=yes
echo "blocks=$(stat -fc %b /)"
"""


@dataclass(frozen=True)
class Interpreter:
    path: str
    version: str
    machine: str
    site: str
    glibc: str | None
    """None with musl."""


@dataclass(frozen=True)
class Image:
    name: str
    """As the entry has it."""
    id: str
    user: str
    workdir: str
    python: Interpreter | None
    programs: dict[str, str]
    start: list[str]
    terminate: list[str]
    volumes: list[str]
    disk_blocks: str | None
    """The size of the file system that holds its containers, as they see it."""


async def examine(container: Container, name: str, reference: str, host_config: dict[str, Any]) -> Image:
    engine = container.engine
    details = await engine.call(lambda: engine.inspect_image(reference))
    try:
        await container.start(details["Id"], ["sh", "-c", "read forever"], host_config, stdin_open=True)
        report = await container.output_of(["sh", "-c", _PROBE])
    except Unavailable as error:
        fix = "a sandbox's image needs `sh` and `sleep`; also check the keys under `sandbox`"
        raise Refused(f"the image {name!r} can't be started: {error}", fix) from error
    finally:
        await container.remove()
    found = {key: value for key, _, value in (line.partition("=") for line in report.splitlines()) if value}
    if "sleep" not in found:
        raise Refused(f"the image {name!r} has no `sleep`", "build it on a base with the usual commands")
    if details["Config"].get("Entrypoint") and "start" not in found:
        log.warning("The ENTRYPOINT of %s is not run. To start a server, give the image a /start.sh.", name)

    python = None
    if "site" in found and tuple(map(int, found["version"].split("."))) >= (3, 9):
        python = Interpreter(
            found["python"], found["version"], found["machine"], found["site"], found.get("glibc")
        )
    else:
        found.pop("python", None)
    return Image(
        name=name,
        id=details["Id"],
        user=details["Config"].get("User", ""),
        workdir=_workdir(name, details["Config"].get("WorkingDir"), writable="writable" in found),
        python=python,
        programs={program: found[program] for program in ("python", "bash", "nc") if program in found},
        start=found.get("start", "").split(),
        terminate=found.get("terminate", "").split(),
        volumes=list(details["Config"].get("Volumes") or ()),
        disk_blocks=found.get("blocks"),
    )


def _workdir(name: str, declared: str | None, *, writable: bool) -> str:
    """An image's WORKDIR holds, as under `docker run`. Without one, a user who can't write to / gets /tmp."""
    if not declared or declared == "/":
        return "/" if writable else "/tmp"
    if not writable:
        log.warning("The user of %s can't write to its WORKDIR, %s. To change that, chown it.", name, declared)
    return declared
