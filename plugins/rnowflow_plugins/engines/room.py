"""The settings that every local engine takes."""

from dataclasses import dataclass

from rnowflow.api import SettingError


@dataclass(frozen=True, kw_only=True)
class Room:
    max_sequences: int = 128
    """How many sequences decode at once."""
    cache_gib: float | None = None
    """Memory for keys and values, on each device. Unset, the engine chooses from what is free."""

    def __post_init__(self) -> None:
        if self.max_sequences < 1:
            raise SettingError("max_sequences", "must be at least 1", "raise it, or remove it")
        if self.cache_gib is not None and self.cache_gib <= 0:
            raise SettingError("cache_gib", "must be above 0", "raise it, or remove it")
