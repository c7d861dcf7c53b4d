"""The bwrap options and rlimits that decide what a bubblewrap box can see and use."""

import os
import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

from rnowflow.api import BoxOptions
from rnowflow_plugins.sandboxes.limits import MIB, Limits

WORKDIR = "/workspace"
WRITABLE = ("/tmp", "/dev/shm", WORKDIR)

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# The rest of /etc may hold passwords, such as a package index's.
_ETC = (
    *("alternatives", "fonts", "ld.so.cache", "localtime", "mime.types", "os-release", "protocols", "services"),
    *("pki/ca-trust", "pki/tls/cert.pem", "pki/tls/certs", "ssl/cert.pem", "ssl/certs", "ssl/openssl.cnf"),
)
_SANDBOX_ETC = Path(__file__).parent / "etc"


def bwrap_options(limits: Limits, options: BoxOptions, python: Path, help_text: str) -> list[str]:
    """Return bwrap's options. `help_text`, from `bwrap --help`, shows what this release supports."""
    arguments = ["--unshare-all", "--unshare-user", "--uid", "1000", "--gid", "1000", "--cap-drop", "ALL"]
    arguments += ["--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox"]
    arguments += ["--disable-userns"] if "--disable-userns" in help_text else []
    arguments += ["--proc", "/proc", "--dev", "/dev"]
    size = ["--size", str(disk_mb(limits) * MIB)] if disk_mb(limits) and "--size" in help_text else []
    for scratch in WRITABLE:
        arguments += [*size, "--tmpfs", scratch]
    for name in ("passwd", "group", "hosts"):
        source = Path("/etc") if options.network and name == "hosts" else _SANDBOX_ETC
        arguments += ["--ro-bind-try", str(source / name), f"/etc/{name}"]
    if options.network:
        arguments += ["--share-net", "--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
    return [*arguments, *_host_mounts(options, python), "--remount-ro", "/dev", "--remount-ro", "/"]


def disk_mb(limits: Limits) -> int:
    """Return the disk limit. A box's files are in memory, so the default is the memory limit."""
    return limits.memory_mb if limits.disk_mb is None else limits.disk_mb


def _host_mounts(options: BoxOptions, python: Path) -> Iterator[str]:
    """Yield the options that mount the host's system folders and Python read-only, and hide private folders.

    A Python installation can't be relocated, so it keeps its path even under the user's home. The folders above it
    appear empty.
    """
    prefixes = {Path(sys.base_prefix), Path(sys.base_prefix).resolve()}
    visible = {*map(Path, _SYSTEM), *(Path("/etc", name) for name in _ETC), python}
    visible |= {prefix / part for prefix in prefixes - {Path("/usr")} for part in ("bin", "lib", "lib64")}
    # A project may be inside a visible folder, as /usr/src/app is.
    private = {folder.resolve() for folder in (options.project, options.home, Path.home())}
    hidden = {folder for folder in private - visible if folder.is_dir() and visible.intersection(folder.parents)}
    for folder in sorted(visible | hidden):
        yield from ["--tmpfs", str(folder)] if folder in hidden else ["--ro-bind-try", str(folder), str(folder)]
    for folder in hidden:
        yield from ["--remount-ro", str(folder)]


def rlimits(limits: Limits) -> list[tuple[int, int]]:
    values = {
        resource.RLIMIT_DATA: limits.memory_mb * MIB,  # not RLIMIT_AS: runtimes reserve far more than they use
        resource.RLIMIT_FSIZE: limits.file_mb * MIB,
        resource.RLIMIT_NPROC: 0 if _why_processes_are_unlimited() else limits.processes,
    }
    return [(resource.RLIMIT_CORE, 0), *((limit, value) for limit, value in values.items() if value)]


def unenforced_limits(limits: Limits) -> Iterator[tuple[str, str]]:
    """Yield the key of each limit that can't be enforced here, with the reason."""
    if limits.processes and (reason := _why_processes_are_unlimited()):
        yield "processes", reason


def _why_processes_are_unlimited() -> str | None:
    if os.getuid() == 0:
        return "for root"
    # Before Linux 5.14, RLIMIT_NPROC counts all the user's processes, including those outside the box.
    kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return "before Linux 5.14" if kernel < (5, 14) else None
