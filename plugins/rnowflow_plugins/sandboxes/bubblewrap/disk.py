"""Disk accounting for bubblewrap boxes, whose files are on tmpfs and so use the host's memory."""

import os
from collections.abc import Iterable

import psutil

from rnowflow_plugins.sandboxes.quota import FILE_BYTES, Disk


class MemoryDisk(Disk):
    """The host's memory, as the disk of all boxes.

    Free memory changes for many reasons, so it doesn't show how much was written. Measuring a box takes only
    microseconds, so every refresh makes every box due for a measurement.
    """

    def refresh(self) -> None:
        self.written += self.limit
        self.free = psutil.virtual_memory().available


def used_bytes(folders: Iterable[int]) -> int:
    """Return the bytes used on these descriptors' file systems, including deleted files that are still open."""
    return sum(
        (usage.f_blocks - usage.f_bfree) * usage.f_frsize + (usage.f_files - usage.f_ffree) * FILE_BYTES
        for usage in map(os.fstatvfs, folders)
    )
