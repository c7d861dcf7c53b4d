"""Where the files of bubblewrap boxes are: in this machine's memory."""

import os
from collections.abc import Iterable

import psutil

from rnowflow_plugins.sandboxes.quota import FILE_BYTES, Disk


class MemoryDisk(Disk):
    """Memory comes and goes for many reasons, and measuring a box costs microseconds, so each is always due."""

    def refresh(self) -> None:
        self.written += self.limit
        self.free = psutil.virtual_memory().available


def used_bytes(folders: Iterable[int]) -> int:
    """What the file systems behind these descriptors hold, deleted files that are still open included."""
    return sum(
        (usage.f_blocks - usage.f_bfree) * usage.f_frsize + (usage.f_files - usage.f_ffree) * FILE_BYTES
        for usage in map(os.fstatvfs, folders)
    )
