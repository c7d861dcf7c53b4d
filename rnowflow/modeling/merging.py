"""Turns an adapter's folder into a whole model's."""

import logging
from pathlib import Path

import torch

from rnowflow.modeling.adapter import Adapter
from rnowflow.modeling.frozen import load_frozen
from rnowflow.modeling.placement import check_fit
from rnowflow.parts import ModelFamily

log = logging.getLogger(__name__)


def merge_in_place(family: ModelFamily, base: str, folder: Path, precision: str, *, quantized: bool) -> None:
    """A QLoRA adapter was trained on its base as that rounds to 4 bits, so it is merged into those values."""
    device, dtype = torch.device("cpu"), getattr(torch, precision)
    check_fit(base, family.count_parameters(base), device, dtype, None)
    if dtype != torch.float32:
        log.warning("In %s, updates much smaller than their weights are rounded away.", precision)
    log.info("Merging the adapter into %s.", base)
    model = load_frozen(family, base, device, dtype, quantized=quantized)
    if quantized:
        model.dequantize(dtype)
    Adapter.saved(model, folder).merge()

    for file in folder.glob("adapter_*"):
        file.unlink()
    # The run's own holds the stop tokens that it was trained with, and none of the base's sampling settings.
    own = {file: file.read_bytes() for file in folder.glob("generation_config.json")}
    model.save_pretrained(folder)
    for file, content in own.items():
        file.write_bytes(content)
