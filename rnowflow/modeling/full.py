"""Full fine-tuning: the model's own weights in the place of an adapter."""

import copy
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rnowflow.modeling.adapter import language_model
from rnowflow.modeling.ranks import ALONE, Ranks, local


class FullWeights:
    """Trains the language model and its head. A vision tower stays frozen."""

    def __init__(self, model: PreTrainedModel, ranks: Ranks = ALONE) -> None:
        self._model, self._ranks = model, ranks
        self._kind = type(model)  # sharding changes it
        for part in (language_model(model), model.get_output_embeddings()):
            part.requires_grad_(True)

    def save(self, folder: Path) -> None:
        if self._ranks.size == 1:
            self._model.save_pretrained(folder)
            return
        own = self._model.state_dict(keep_vars=True)
        whole = {id(one): self._ranks.assembled(local(one), one) for one in _distinct(own)}
        if self._ranks.leads:
            with torch.device("meta"):
                plain = self._kind(copy.deepcopy(self._model.config))
            plain.load_state_dict({name: whole[id(one)] for name, one in own.items()}, assign=True)
            plain.save_pretrained(folder)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        # Through transformers, which renames and fuses weights between its files and its modules.
        ranks, own = self._ranks, self._model.state_dict(keep_vars=True)
        saved = self._kind.from_pretrained(folder, dtype=self._model.dtype).state_dict() if ranks.leads else {}
        for name, weight in own.items():
            sent = (
                saved[name].to(weight.dtype)
                if ranks.leads
                else torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            )
            local(weight).copy_(ranks.own_part(ranks.from_leader(sent, weight.device), weight))


def _distinct(tensors: dict[str, Tensor]) -> list[Tensor]:
    return list({id(one): one for one in tensors.values()}.values())
