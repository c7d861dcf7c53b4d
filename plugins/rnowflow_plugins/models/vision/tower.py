"""Runs each image through the frozen vision tower once, and puts its features into rows of tokens."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Any, Self

import torch
from cachetools import LRUCache
from torch import Tensor, nn

from rnowflow.api import Patch
from rnowflow.modeling import free_memory
from rnowflow_plugins.models.vision.tokens import Picture

_MEMORY_SHARE = 8
_DEEPSTACK = "rnowflow_deepstack"


class Tower:
    """Caches a vision tower's features. Copies of a model share it, so the policy and the reference agree."""

    def __init__(self, model: Any) -> None:
        cache_bytes = free_memory(torch.device("cpu")) // _MEMORY_SHARE
        self._features: LRUCache[int, Tensor] = LRUCache(cache_bytes, attrgetter("nbytes"))
        self._attention = model.config.vision_config._attn_implementation

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @classmethod
    def attach(cls, model: Any) -> None:
        model.rnowflow_tower = cls(model)
        model.get_decoder().register_forward_pre_hook(_deliver_deepstack, with_kwargs=True)

    @staticmethod
    def of(model: Any) -> "Tower":
        tower: Tower = model.rnowflow_tower
        return tower

    def inputs(self, model: Any, tokens: Sequence[int], positions: Sequence[int]) -> dict[str, Any]:
        """Implement `ModelFamily.image_inputs`."""
        patches = [token for token in tokens if isinstance(token, Patch)]
        slices = [
            self._features_of(model, picture)[:, [patch.index for patch in group]]
            for picture, group in groupby(patches, attrgetter("image"))
        ]
        features, *deepstack = torch.cat(slices, dim=1).to(model.device)

        ids, position_ids = (torch.tensor([row], device=model.device) for row in (tokens, positions))
        is_patch = ids < 0
        embeddings = model.get_input_embeddings()(ids.clamp(min=0)).index_put((is_patch,), features)
        if patches[0].image.columns:
            offsets = position_ids.new_tensor(
                [(0, *divmod(patch.index, patch.image.columns)) for patch in patches]
            )
            position_ids = position_ids.repeat(3, 1, 1)
            position_ids[:, is_patch] += offsets.T
        inputs: dict[str, Any] = {"inputs_embeds": embeddings, "position_ids": position_ids}
        if deepstack:
            inputs[_DEEPSTACK] = {"visual_pos_masks": is_patch, "deepstack_visual_embeds": deepstack}
        return inputs

    def _features_of(self, model: Any, picture: Picture) -> Tensor:
        """Return (levels, patches, width) features on the CPU: the embeddings, then DeepStack's levels."""
        if (features := self._features.get(picture.key)) is None:
            features = self._encode(model, picture).cpu()
            with suppress(ValueError):  # larger than the whole cache
                self._features[picture.key] = features
        return features

    @torch.no_grad()
    def _encode(self, model: Any, picture: Picture) -> Tensor:
        # Prefix sharing replaces the whole model's attention, but a vision tower's attention is not causal.
        if model.config.vision_config._attn_implementation != self._attention:
            model.set_attn_implementation({"vision_config": self._attention})
        inputs = picture.model_inputs().to(model.device, model.dtype)
        arguments = _decoder_arguments(model, inputs)
        embeddings = arguments["inputs_embeds"][inputs["input_ids"] == model.config.image_token_id]
        return torch.stack([embeddings, *(arguments.get("deepstack_visual_embeds") or ())])


class _DecoderReached(Exception):
    pass


def _decoder_arguments(model: Any, inputs: Any) -> dict[str, Any]:
    """Capture the arguments that the model passes to its decoder, which are alike in all architectures."""
    arguments: dict[str, Any] = {}

    def intercept(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        arguments.update(kwargs)
        raise _DecoderReached

    with model.get_decoder().register_forward_pre_hook(intercept, with_kwargs=True), suppress(_DecoderReached):
        model(**inputs, use_cache=False)
    return arguments


def _deliver_deepstack(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Pass the DeepStack features to the decoder. The outer model would overwrite them under their real names."""
    deepstack = kwargs.pop(_DEEPSTACK, {})
    return args, kwargs | deepstack
