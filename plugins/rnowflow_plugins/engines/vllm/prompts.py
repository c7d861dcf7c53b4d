"""Token streams as vLLM's prompts. It expands each image's placeholder itself, and must arrive at the same ids."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedConfig

from rnowflow.api import Patch, ServedModel

_IMAGES_IN_A_PROMPT = 256
_SIZE_SETTINGS = ("size", "do_image_splitting")


def image_arguments(model: ServedModel) -> dict[str, Any]:
    if (processor := getattr(model.chat, "processor", None)) is None:
        # Ids go in and out, and without a tokenizer vLLM takes those beyond its size too.
        # vLLM builds the checkpoint's class, which may see even where the learner loads only its text half.
        sees = PreTrainedConfig.get_config_dict(model.path)[0].get("vision_config") is not None
        return {"language_model_only": True} if sees else {"skip_tokenizer_init": True}
    settings = processor.stock.image_processor.to_dict()
    return {
        "limit_mm_per_prompt": {"image": _IMAGES_IN_A_PROMPT, "video": 0},
        # Its cache assumes that every prompt which it has laid out is then sent, and here a wrong one is not.
        "mm_processor_cache_gb": 0,
        "mm_processor_kwargs": {key: settings[key] for key in _SIZE_SETTINGS if key in settings},
    }


def as_prompt(tokens: Sequence[int]) -> dict[str, Any]:
    if min(tokens) >= 0:
        return {"prompt_token_ids": list(tokens)}
    from rnowflow_plugins.models.vision.decoding import decode

    firsts = [
        (at, token.image) for at, token in enumerate(tokens) if isinstance(token, Patch) and token.index == 0
    ]
    ids: list[int] = []
    end = 0
    for at, picture in firsts:
        processor = picture.processor
        ids += tokens[end : at - picture.lead]
        ids += processor.stock.tokenizer.encode(processor.placeholder, add_special_tokens=False)
        end = at - picture.lead + picture.length
    return {
        "prompt_token_ids": [*ids, *tokens[end:]],
        "multi_modal_data": {"image": [decode(picture.url) for _, picture in firsts]},
        "multi_modal_uuids": {"image": [str(picture.key) for _, picture in firsts]},
    }


def expanded(tokens: Sequence[int]) -> list[int]:
    """The ids that vLLM should make of `as_prompt(tokens)`."""
    return [one.image.processor.stock.image_token_id if isinstance(one, Patch) else one for one in tokens]
