"""Loads a model's processor with Pillow alone. Video support, which needs torchvision, is left out."""

import copy
import hashlib
import inspect
import json
from pathlib import Path
from typing import Any, ClassVar

import transformers
from PIL import Image
from transformers import AutoImageProcessor, ProcessorMixin
from transformers.utils import VIDEO_PROCESSOR_NAME
from transformers.utils.hub import cached_file

from rnowflow_plugins.models.vision.architectures import Architecture

_PARTS = ["image_processor", "tokenizer"]


class Processor:
    """A model's image processor. `stock` is the transformers object that it wraps."""

    loaded: ClassVar[dict[str, "Processor"]] = {}

    def __init__(self, path: str, architecture: Architecture, tokenizer: Any) -> None:
        settings, _ = ProcessorMixin.get_processor_dict(path)
        stock = getattr(transformers, architecture.processor_class)
        accepted = inspect.signature(stock).parameters.keys() - stock.get_attributes()
        without_video = type(stock.__name__, (stock,), {"get_attributes": staticmethod(_PARTS.copy)})
        self.architecture = architecture
        self.stock = without_video(
            AutoImageProcessor.from_pretrained(path, backend="pil", trust_remote_code=False),
            copy.deepcopy(tokenizer),  # a processor may add tokens, and runs on other threads
            **{key: value for key, value in settings.items() if key in accepted},
        )
        self.placeholder = architecture.placeholder(self.stock)
        self._video_settings = settings.get("video_processor") or _video_settings(path)

    def __call__(self, picture: Image.Image) -> Any:
        """Return the model's inputs for a sequence that holds only this image."""
        return self.stock(
            text=[self.placeholder], images=[[picture]], add_special_tokens=False, return_tensors="pt"
        )

    def register(self) -> str:
        """Add the configured processor to `loaded`, and return its key, which is the same in every process."""
        stock = self.stock
        traits = (
            type(stock).__name__,
            stock.image_token_id,
            len(stock.tokenizer),
            stock.image_processor.to_json_string(),
        )
        self.loaded[key := hashlib.sha256(repr(traits).encode()).hexdigest()] = self
        return key

    def save(self, folder: Path) -> None:
        """Save the files that AutoProcessor needs, with the image size that was trained on."""
        self.stock.save_pretrained(folder)
        self.stock.image_processor.save_pretrained(folder)
        if self._video_settings:
            (folder / VIDEO_PROCESSOR_NAME).write_text(json.dumps(self._video_settings, indent=2))


def _video_settings(path: str) -> Any:
    try:
        file = cached_file(path, VIDEO_PROCESSOR_NAME)
    except OSError:
        return None
    return file and json.loads(Path(file).read_bytes())
