"""The part of a project that a learner, a sampler or a teacher needs."""

from dataclasses import dataclass

from rnowflow.config.validate import Settings
from rnowflow.interfaces import ChatOptions
from rnowflow.runs.sources import ModelSource


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Which models to load, and how. It holds no rows, user code or secrets, so it is cheap to send."""

    settings: Settings
    policy: ModelSource
    teacher: ModelSource | None
    chat_options: ChatOptions
    supervised: bool
