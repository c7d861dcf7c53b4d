"""Converts token ids to vLLM prompts. vLLM expands image placeholders itself, and must get the same ids."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedConfig

from rnowflow.api import Patch, ServedModel

_IMAGES_IN_A_PROMPT = 256
_SIZE_SETTINGS = ("size", "do_image_splitting")


def image_arguments(model: ServedModel) -> dict[str, Any]:
    if (processor := getattr(model.chat, "processor", None)) is None:
        # Only ids go in and out. Without a tokenizer, vLLM also accepts ids beyond the tokenizer's vocabulary.
        # vLLM builds the checkpoint's class, with any vision tower, even if the learner loads only the text half.
        has_vision = PreTrainedConfig.get_config_dict(model.path)[0].get("vision_config") is not None
        return {"language_model_only": True} if has_vision else {"skip_tokenizer_init": True}
    settings = processor.stock.image_processor.to_dict()
    return {
        "limit_mm_per_prompt": {"image": _IMAGES_IN_A_PROMPT, "video": 0},
        # That cache assumes that every processed prompt is then submitted, but a mismatched one is not.
        "mm_processor_cache_gb": 0,
        "mm_processor_kwargs": {key: settings[key] for key in _SIZE_SETTINGS if key in settings},
    }


def as_prompt(tokens: Sequence[int]) -> dict[str, Any]:
    if min(tokens) >= 0:
        return {"prompt_token_ids": list(tokens)}
    from rnowflow_plugins.models.vision.decoding import decode

    images = [
        (position, token.image)
        for position, token in enumerate(tokens)
        if isinstance(token, Patch) and token.index == 0
    ]
    ids: list[int] = []
    end = 0
    for position, picture in images:
        processor = picture.processor
        ids += tokens[end : position - picture.lead]
        ids += processor.stock.tokenizer.encode(processor.placeholder, add_special_tokens=False)
        end = position - picture.lead + picture.length
    return {
        "prompt_token_ids": [*ids, *tokens[end:]],
        "multi_modal_data": {"image": [decode(picture.url) for _, picture in images]},
        "multi_modal_uuids": {"image": [str(picture.key) for _, picture in images]},
    }


def expanded_ids(tokens: Sequence[int]) -> list[int]:
    """Return the ids that vLLM should produce from `as_prompt(tokens)`."""
    return [token.image.processor.stock.image_token_id if isinstance(token, Patch) else token for token in tokens]
