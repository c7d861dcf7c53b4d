"""Loads a frozen base model, and keeps bitsandbytes off its path for CPUs with bfloat16 instructions.

On such a CPU, importing bitsandbytes downloads a kernel from the Hub and runs it. Its layers also repack their
weights for a matmul that rounds to bfloat16 and has no gradient.
"""

import logging
import sys
from contextlib import suppress
from importlib import import_module

import torch
from transformers import PreTrainedModel

from rnowflow.interfaces import ModelFamily


def load_frozen(
    family: ModelFamily, path: str, device: torch.device, dtype: torch.dtype, *, quantized: bool
) -> PreTrainedModel:
    import_bitsandbytes()
    model = family.load_model(path, device, dtype, quantized=quantized).requires_grad_(False)
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
    return model


def import_bitsandbytes() -> None:
    """Import bitsandbytes without its Hub kernel. Call this before peft, which imports it if it is installed."""
    if "bitsandbytes" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it warns of the missing kernel
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # makes its import fail
    try:
        with suppress(ImportError):
            import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
