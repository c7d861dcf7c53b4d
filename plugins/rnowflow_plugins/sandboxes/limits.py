"""The limits that every provider takes."""

from dataclasses import dataclass

from rnowflow.api import SettingError

MIB = 2**20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """For each box. 0 turns a limit off."""

    memory_mb: int = 2048
    processes: int = 512
    """Threads count too."""
    file_mb: int = 1024
    """The size of any one file."""
    disk_mb: int | None = None
    """The size of all the files that a box writes. Unset, it is the provider's default."""

    def __post_init__(self) -> None:
        for key, least in (("memory_mb", 32), ("processes", 16), ("file_mb", 1), ("disk_mb", 1)):
            if (value := getattr(self, key)) and value < least:
                raise SettingError(key, f"can't be {value}", f"use at least {least}, or 0 for no limit")
