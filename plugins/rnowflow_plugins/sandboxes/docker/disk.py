"""Disk accounting for Docker: how much is written to the engine's disk, and how much one container uses."""

import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rnowflow_plugins.sandboxes.limits import MIB
from rnowflow_plugins.sandboxes.quota import FILE_BYTES, Disk

DEFAULT_MB = 4096

UNCOUNTED_BLOCKS_SCRIPT = """
[ $# = 0 ] || du -skx "$@" | while read -r size _; do echo $((size * 2)); done
find /proc/[0-9]*/fd -type l -exec stat -Lc '%h %i %b %F' {} + | sort -u | while read -r links _ blocks kind; do
    [ "$links $kind" = "0 regular file" ] && echo $blocks
done
"""
"""Prints, in 512-byte blocks, the usage that Docker omits: the given volumes, and open files that were deleted."""

_CONTAINERD_ROOT = "/var/lib/containerd"
# The write rates that are assumed for a remote engine, whose disk can't be observed.
_BYTES_PER_SECOND = 500 * MIB
_FILES_PER_SECOND = 10_000


class EngineDisk(Disk):
    """The disk of a Docker engine. For a local engine, the drop in free space shows how much has been written."""

    def __init__(self, limit_mb: int, info: Mapping[str, Any]) -> None:
        super().__init__(limit_mb)
        self.files_created = 0.0
        self._candidates = (
            [info["DockerRootDir"], _CONTAINERD_ROOT] if info["Name"] == socket.gethostname() else []
        )
        self._usage: dict[str, os.statvfs_result] = {}
        self._refreshed = time.monotonic()

    @property
    def is_local(self) -> bool:
        return bool(self._usage)

    def locate(self, blocks: str | None) -> None:
        """Watch the engine's folders if one is on a file system of `blocks` blocks, the size a container sees."""
        by_device = {}
        for folder in self._candidates:
            with suppress(OSError):
                by_device[os.stat(folder).st_dev] = folder, os.statvfs(folder)  # noqa: PTH116
        if not self.is_local and any(str(usage.f_blocks) == blocks for _, usage in by_device.values()):
            self._usage = dict(by_device.values())

    def refresh(self) -> None:
        before, self._refreshed = self._refreshed, time.monotonic()
        if not self.is_local:
            self.written += (self._refreshed - before) * _BYTES_PER_SECOND
            self.files_created += (self._refreshed - before) * _FILES_PER_SECOND
            return
        for folder, previous in self._usage.items():
            with suppress(OSError):
                self._usage[folder] = current = os.statvfs(folder)
                files = max(previous.f_ffree - current.f_ffree, 0)
                self.files_created += files
                self.written += max(previous.f_bfree - current.f_bfree, 0) * current.f_frsize + files * FILE_BYTES
        self.free = min(usage.f_bavail * usage.f_frsize for usage in self._usage.values())


def folder_size(root: str) -> int:
    """Return the bytes that a tree takes on disk. This blocks, and raises OSError if a part can't be read."""
    sizes, folders = {}, [root]
    while folders:
        with suppress(FileNotFoundError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    sizes[entry.inode()] = max(512 * entry.stat(follow_symlinks=False).st_blocks, FILE_BYTES)
                    folders += [entry.path] if entry.is_dir(follow_symlinks=False) else []
    os.stat(root)  # noqa: PTH116 (a missing tree must raise, rather than count as empty)
    return sum(sizes.values())
