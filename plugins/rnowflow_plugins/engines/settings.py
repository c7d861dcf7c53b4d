"""The settings that every local engine takes."""

from dataclasses import dataclass

from rnowflow.api import SettingError


@dataclass(frozen=True, kw_only=True)
class LocalEngineSettings:
    """The limits on a local engine's batch and KV cache."""

    max_sequences: int = 128
    """How many sequences decode at once."""
    cache_gib: float | None = None
    """The size of the KV cache on each device. If it is unset, the engine chooses one from the free memory."""

    def __post_init__(self) -> None:
        if self.max_sequences < 1:
            raise SettingError("max_sequences", "must be at least 1", "raise it, or remove it")
        if self.cache_gib is not None and self.cache_gib <= 0:
            raise SettingError("cache_gib", "must be above 0", "raise it, or remove it")
