"""`model.family=causal_lm`: any decoder that transformers loads, of text alone or of images and text."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rnowflow.api import ChatFormat, ChatOptions, ModelFamily, Refused, SettingError
from rnowflow_plugins.models.configs import (
    auto_class,
    build_skeleton,
    planning_config,
    quantization_settings,
    read_config,
)
from rnowflow_plugins.models.hub import has_tower, loading
from rnowflow_plugins.models.tokenizer import load_format
from rnowflow_plugins.models.vision.architectures import ARCHITECTURES

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)

_MIN_IMAGE_PIXELS = 64 * 64
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


@dataclass(frozen=True, kw_only=True)
class CausalLM(ModelFamily):
    """Code from a model's repository is never run."""

    max_image_pixels: int | None = None
    """Larger images are scaled down to this width times height. Unset, the model's own limit holds."""
    split_images: bool = False
    """Show SmolVLM and Idefics3 an image's tiles too, and not just its thumbnail."""

    def __post_init__(self) -> None:
        if self.max_image_pixels is not None and self.max_image_pixels < _MIN_IMAGE_PIXELS:
            fix = "give the width times the height, such as 1048576 for 1024 by 1024"
            raise SettingError("max_image_pixels", f"must be at least {_MIN_IMAGE_PIXELS}", fix)

    def count_parameters(self, path: str) -> int:
        import torch

        return int(self.load_skeleton(path, torch.float32).num_parameters())

    def load_skeleton(self, path: str, dtype: torch.dtype) -> PreTrainedModel:
        return _with_tower(build_skeleton(path, planning_config(path), dtype))

    def quantization(self, path: str) -> str | None:
        from rnowflow_plugins.models.quantization import quantization_of

        if not (settings := quantization_settings(planning_config(path))):
            return None
        known = quantization_of(settings)
        return known.name if known else str(settings.get("quant_method", "bitsandbytes"))

    def stored_bytes(self, path: str, dtype: torch.dtype) -> int:
        from rnowflow_plugins.models.quantization import stored_bytes

        config = planning_config(path)
        return stored_bytes(build_skeleton(path, config, dtype), quantization_settings(config))

    def load_model(
        self, path: str, device: torch.device, dtype: torch.dtype, *, quantized: bool = False
    ) -> PreTrainedModel:
        config = read_config(path)
        loader = auto_class(path, config)
        with loading(path):
            _announce_download(path)
            model, report = loader.from_pretrained(
                path,
                dtype=dtype,
                device_map=device,
                trust_remote_code=False,
                output_loading_info=True,
                **(_four_bits(config, dtype) if quantized else {}),
            )
        if missing := sorted(report["missing_keys"]):
            cause = f"{path} has no weights for {missing[0]}, which would be left random"
            raise Refused(cause, "name a complete causal language model")
        return _with_tower(model)

    def load_format(self, path: str, options: ChatOptions) -> ChatFormat:
        return load_format(path, options, self.max_image_pixels, self.split_images)

    def image_inputs(
        self, model: PreTrainedModel, tokens: Sequence[int], positions: Sequence[int]
    ) -> dict[str, Any]:
        from rnowflow_plugins.models.vision.tower import Tower

        return Tower.of(model).inputs(model, tokens, positions)


def _with_tower(model: PreTrainedModel) -> PreTrainedModel:
    if model.config.model_type in ARCHITECTURES:
        from rnowflow_plugins.models.vision.tower import Tower

        Tower.attach(model)
    return model


def _four_bits(config: Any, dtype: torch.dtype) -> dict[str, Any]:
    """QLoRA's NF4, with its scales quantised too. The head and a vision tower keep their precision."""
    from transformers import BitsAndBytesConfig

    if getattr(config, "quantization_config", None):
        raise Refused("this model is saved in a quantised form already", "use model.tuning=lora")
    spared = ["lm_head", "model.visual", "model.vision_model", "model.connector"] if has_tower(config) else None
    settings = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": dtype}
    four_bits: dict[str, Any] = {f"bnb_4bit_{key}": value for key, value in settings.items()}
    return {
        "quantization_config": BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=spared, **four_bits)
    }


def _announce_download(path: str) -> None:
    """The Hub's progress bars only appear in a terminal."""
    from huggingface_hub import constants, try_to_load_from_cache

    if Path(path).is_dir() or constants.HF_HUB_OFFLINE:
        return
    if not any(isinstance(try_to_load_from_cache(path, file), str) for file in _WEIGHT_FILES):
        log.info("Downloading its weights to %s. That happens only once.", constants.HF_HUB_CACHE)


def rnowflow_models() -> dict[str, type[ModelFamily]]:
    return {"causal_lm": CausalLM}
