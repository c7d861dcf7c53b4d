"""The resource limits that every built-in sandbox backend accepts."""

from dataclasses import dataclass

from rnowflow.api import SettingError

MIB = 2**20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The resource limits of each box. A value of 0 turns a limit off."""

    memory_mb: int = 2048
    processes: int = 512
    """The maximum number of processes and threads."""
    file_mb: int = 1024
    """The maximum size of a single file."""
    disk_mb: int | None = None
    """The maximum total size of the files that a box writes. None selects the backend's default."""

    def __post_init__(self) -> None:
        for key, minimum in (("memory_mb", 32), ("processes", 16), ("file_mb", 1), ("disk_mb", 1)):
            if (value := getattr(self, key)) and value < minimum:
                raise SettingError(key, f"can't be {value}", f"use at least {minimum}, or 0 for no limit")
