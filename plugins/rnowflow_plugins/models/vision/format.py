"""The chat format of a model that reads images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rnowflow.api import ChatOptions
from rnowflow_plugins.models.chat import TemplateFormat
from rnowflow_plugins.models.untrained import Weights
from rnowflow_plugins.models.vision.processor import Processor
from rnowflow_plugins.models.vision.tokens import ImageTokens


class VisionFormat(TemplateFormat):
    """A chat format that also tokenizes images, and saves the model's processor."""

    def __init__(
        self, tokenizer: Any, stop_ids: Sequence[int], options: ChatOptions, processor: Processor, weights: Weights
    ) -> None:
        super().__init__(tokenizer, stop_ids, options, ImageTokens(processor), weights)
        self.processor = processor

    def save(self, folder: Path) -> None:
        self.processor.save(folder)
        super().save(folder)  # saved last, to overwrite the processor's chat template with the trained one
