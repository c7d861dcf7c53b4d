"""`model.family=causal_lm`: any decoder that transformers loads, of text alone or of images and text."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rnowflow.api import ChatFormat, ChatOptions, ModelFamily, Refused, SettingError
from rnowflow_plugins.models.vision.architectures import ARCHITECTURES

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)

_MIN_IMAGE_PIXELS = 64 * 64
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")

# Billions of parameters, so that a preset that can't fit is refused even if its config is out of reach.
_SIZES = {
    "Qwen/Qwen3-4B": 4.0,
    "Qwen/Qwen3-8B": 8.2,
    "Qwen/Qwen3-32B": 32.8,
    "Qwen/Qwen3-30B-A3B": 30.5,
    "Qwen/Qwen3-235B-A22B": 235,
    "Qwen/Qwen3-VL-30B-A3B": 31,
    "Qwen/Qwen3-VL-235B-A22B": 235,
    "meta-llama/Llama-3.1-8B": 8.0,
    "meta-llama/Llama-3.1-70B": 70.6,
    "meta-llama/Llama-3.2-1B": 1.2,
    "meta-llama/Llama-3.2-3B": 3.2,
    "meta-llama/Llama-3.3-70B": 70.6,
    "deepseek-ai/DeepSeek-V3.1": 671,
    "openai/gpt-oss-20b": 21,
    "openai/gpt-oss-120b": 117,
    "moonshotai/Kimi-K2": 1000,
}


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
        for name, billions in _SIZES.items():
            if path == name or path.startswith(f"{name}-"):
                return int(billions * 1e9)

        import torch

        return int(self.load_skeleton(path, torch.float32).num_parameters())

    def load_skeleton(self, path: str, dtype: torch.dtype) -> PreTrainedModel:
        import torch

        config = _config(path)
        loader = _loader(path, config)
        with _loading(path), torch.device("meta"):
            return _with_tower(loader.from_config(config, dtype=dtype, trust_remote_code=False))

    def load_model(
        self, path: str, device: torch.device, dtype: torch.dtype, *, quantized: bool = False
    ) -> PreTrainedModel:
        config = _config(path)
        loader = _loader(path, config)
        with _loading(path):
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
        from rnowflow_plugins.models.chat import TemplateFormat

        base = _base_of(path)
        config = _config(base)
        tokenizer, stop_ids = _tokenizer(path, base, config), _stop_ids(path, config)
        if not (architecture := ARCHITECTURES.get(config.model_type)):
            reason = "this model reads no images"
            if _has_tower(config):
                reason = f"images are not supported for {config.model_type} models"
                log.warning("Only text can be used: %s. They are for %s.", reason, ", ".join(ARCHITECTURES))
            self._announce_idle({"max_image_pixels": reason, "split_images": reason})
            return TemplateFormat(tokenizer, stop_ids, options)

        from rnowflow_plugins.models.vision.format import VisionFormat
        from rnowflow_plugins.models.vision.processor import Processor

        with _loading(base):
            processor = Processor(base, architecture, tokenizer)
        self._announce_idle(
            architecture.configure(processor.stock.image_processor, self.max_image_pixels, self.split_images)
        )
        return VisionFormat(tokenizer, stop_ids, options, processor)

    def image_inputs(
        self, model: PreTrainedModel, tokens: Sequence[int], positions: Sequence[int]
    ) -> dict[str, Any]:
        from rnowflow_plugins.models.vision.tower import Tower

        return Tower.of(model).inputs(model, tokens, positions)

    def _announce_idle(self, reasons: dict[str, str]) -> None:
        for key, reason in reasons.items():
            if getattr(self, key):
                log.warning("model.%s has no effect: %s.", key, reason)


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
    spared = ["lm_head", "model.visual", "model.vision_model", "model.connector"] if _has_tower(config) else None
    settings = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": dtype}
    four_bits: dict[str, Any] = {f"bnb_4bit_{key}": value for key, value in settings.items()}
    return {
        "quantization_config": BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=spared, **four_bits)
    }


def _base_of(path: str) -> str:
    """An adapter's folder holds a tokenizer, but no config."""
    if (file := Path(path, "adapter_config.json")).is_file():
        return str(json.loads(file.read_bytes())["base_model_name_or_path"])
    return path


def _config(path: str) -> Any:
    from transformers import AutoConfig

    with _loading(path):
        return AutoConfig.from_pretrained(path, trust_remote_code=False)


def _has_tower(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def _loader(path: str, config: Any) -> Any:
    import transformers

    if not config.is_encoder_decoder:
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type not in ARCHITECTURES:
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    raise Refused(f"{path} is a {config.model_type} model, which is not supported", "use a decoder-only model")


def _tokenizer(path: str, base: str, config: Any) -> Any:
    from transformers import AutoTokenizer, ProcessorMixin

    with _loading(path):
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        # The processor's template is the one that knows images, but an adapter keeps the one it was trained with.
        if _has_tower(config) and (path == base or not tokenizer.chat_template):
            settings, _ = ProcessorMixin.get_processor_dict(base)
            tokenizer.chat_template = settings.get("chat_template") or tokenizer.chat_template
    if not tokenizer.encode("a", add_special_tokens=False):
        raise Refused(f"{path} has no tokenizer", "save the tokenizer's files beside the model")
    return tokenizer


def _stop_ids(path: str, config: Any) -> list[int]:
    """Of the generation config only the stop tokens count: its top_k or penalties would bias the gradient."""
    from transformers import GenerationConfig

    sources = [config, config.get_text_config()]
    with suppress(OSError):
        sources.insert(0, GenerationConfig.from_pretrained(path))
    for source in sources:
        if (stops := getattr(source, "eos_token_id", None)) is not None:
            return [stops] if isinstance(stops, int) else list(stops)
    return []


def _announce_download(path: str) -> None:
    """The Hub's progress bars only appear in a terminal."""
    from huggingface_hub import constants, try_to_load_from_cache

    if Path(path).is_dir() or constants.HF_HUB_OFFLINE:
        return
    if not any(isinstance(try_to_load_from_cache(path, file), str) for file in _WEIGHT_FILES):
        log.info("Downloading its weights to %s. That happens only once.", constants.HF_HUB_CACHE)


@contextmanager
def _loading(path: str) -> Iterator[None]:
    from safetensors import SafetensorError
    from transformers.utils.logging import set_tqdm_hook

    # This hides transformers' own bars. Those of a download are the Hub's.
    set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        fix = "check the name and the connection; a gated model needs HF_TOKEN, in the shell or in .env"
        raise Refused(f"the model {path} can't be loaded: {reason}", fix) from error


def rnowflow_models() -> dict[str, type[ModelFamily]]:
    return {"causal_lm": CausalLM}
