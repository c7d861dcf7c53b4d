"""Gives a loaded model its adapter, and marks the weights that are to be trained."""

import logging
from pathlib import Path

from transformers import PreTrainedModel

from rnowflow.config.validate import Settings
from rnowflow.modeling.adapter import Adapter
from rnowflow.modeling.full import FullWeights
from rnowflow.modeling.ranks import SINGLE_RANK, Ranks
from rnowflow.utils.seeds import derive_seed

log = logging.getLogger(__name__)

TrainedWeights = Adapter | FullWeights | None


def prepare_for_tuning(
    model: PreTrainedModel, settings: Settings, saved: Path | None, *, training: bool, ranks: Ranks = SINGLE_RANK
) -> TrainedWeights:
    """Change `model` in place, and return the object that saves and loads its trained weights.

    `saved` is the folder of an adapter to start from.
    """
    config, adapter = settings.config, Adapter.saved(model, saved) if saved else None
    if not training:
        return adapter
    if config.model.tuning == "full":
        if adapter:
            adapter.merge()
        return FullWeights(model, settings.model, ranks)
    rank = config.model.qlora_rank
    alpha = config.model.qlora_alpha or 2 * rank
    if adapter is None:
        return Adapter.fresh(model, rank, alpha, derive_seed(config.seed, "adapter"))
    if (adapter.rank, adapter.alpha) != (rank, alpha) and model.device.type != "meta":
        message = "model.qlora_rank and qlora_alpha have no effect: the saved adapter has rank %d and alpha %d."
        log.warning(message, adapter.rank, adapter.alpha)
    return adapter
