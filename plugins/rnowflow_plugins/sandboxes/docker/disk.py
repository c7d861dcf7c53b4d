"""How much is being written to the engine's disk, and how much of it by one container."""

import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rnowflow_plugins.sandboxes.limits import MIB
from rnowflow_plugins.sandboxes.quota import FILE_BYTES, Disk

DEFAULT_MB = 4096

OUTSIDE_THE_LAYER = """
[ $# = 0 ] || du -skx "$@" | while read -r size _; do echo $((size * 2)); done
find /proc/[0-9]*/fd -type l -exec stat -Lc '%h %i %b %F' {} + | sort -u | while read -r links _ blocks kind; do
    [ "$links $kind" = "0 regular file" ] && echo $blocks
done
"""
"""Prints, in 512-byte blocks, what the engine doesn't count: these volumes, and deleted files that are open."""

_CONTAINERD_ROOT = "/var/lib/containerd"
# Assumed for a disk that can't be seen from here.
_BYTES_A_SECOND = 500 * MIB
_FILES_A_SECOND = 10_000


class EngineDisk(Disk):
    """The disk of a Docker engine. If it is this machine's, its free space shows how much is being written."""

    def __init__(self, limit_mb: int, info: Mapping[str, Any]) -> None:
        super().__init__(limit_mb)
        self.files_made = 0.0
        self._candidates = (
            [info["DockerRootDir"], _CONTAINERD_ROOT] if info["Name"] == socket.gethostname() else []
        )
        self._usage: dict[str, os.statvfs_result] = {}
        self._refreshed = time.monotonic()

    @property
    def is_local(self) -> bool:
        return bool(self._usage)

    def locate(self, blocks: str | None) -> None:
        """Watch the engine's folders, if one is on a file system of the size that a container sees."""
        by_device = {}
        for folder in self._candidates:
            with suppress(OSError):
                by_device[os.stat(folder).st_dev] = folder, os.statvfs(folder)  # noqa: PTH116
        if not self.is_local and any(str(usage.f_blocks) == blocks for _, usage in by_device.values()):
            self._usage = dict(by_device.values())

    def refresh(self) -> None:
        before, self._refreshed = self._refreshed, time.monotonic()
        if not self.is_local:
            self.written += (self._refreshed - before) * _BYTES_A_SECOND
            self.files_made += (self._refreshed - before) * _FILES_A_SECOND
            return
        for folder, then in self._usage.items():
            with suppress(OSError):
                self._usage[folder] = now = os.statvfs(folder)
                files = max(then.f_ffree - now.f_ffree, 0)
                self.files_made += files
                self.written += max(then.f_bfree - now.f_bfree, 0) * now.f_frsize + files * FILE_BYTES
        self.free = min(usage.f_bavail * usage.f_frsize for usage in self._usage.values())


def folder_size(root: str) -> int:
    """The bytes that a tree takes on disk. It blocks, and raises OSError if a part of it can't be read."""
    sizes, folders = {}, [root]
    while folders:
        with suppress(FileNotFoundError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    sizes[entry.inode()] = max(512 * entry.stat(follow_symlinks=False).st_blocks, FILE_BYTES)
                    folders += [entry.path] if entry.is_dir(follow_symlinks=False) else []
    os.stat(root)  # noqa: PTH116 (a tree that isn't there is not an empty one)
    return sum(sizes.values())
