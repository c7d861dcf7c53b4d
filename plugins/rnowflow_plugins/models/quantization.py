"""Dequantises checkpoints in MXFP4, FP8, INT8 and INT4 as they are read.

Their inference kernels have no backward pass, and their packed tensors can't be sharded. transformers' own
dequantisers read whole tensors, and reject those of DeepSeek's FP8 matrices that end in a partial block.
"""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_BIAS = 127
_NEVER_QUANTIZED = r".*(embed_tokens|lm_head|\.gate\.|\.router\.|visual\.|vision_|bias$)"


class StoredTensor(Protocol):
    """A tensor in a checkpoint. Calling it reads a range of its rows."""

    def __call__(self, rows: slice = ...) -> Tensor: ...


Stored = Mapping[str, StoredTensor]
ALL = slice(None)


@dataclass(frozen=True)
class Quantization(ABC):
    """A format in which a checkpoint stores some of its matrices."""

    name: str
    bits: float
    """The bits per weight, including the scales."""
    skipped: tuple[str, ...] = ()
    """Regular expressions that match the modules that are not quantised."""

    @abstractmethod
    def dequantized(self, stored: Stored) -> Stored:
        """Return readers for the tensors that the checkpoint would hold if it were not quantised."""


class Mxfp4(Quantization):
    """MXFP4, as in gpt-oss's experts: blocks of 32 four-bit floats that share a power-of-two scale."""

    def dequantized(self, stored: Stored) -> Stored:
        names = [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]
        return {**stored, **{name: partial(self._read, stored, name) for name in names}}

    @staticmethod
    def _read(stored: Stored, name: str, rows: slice = ALL) -> Tensor:
        blocks, scales = stored[f"{name}_blocks"](rows), stored[f"{name}_scales"](rows)
        # bfloat16 holds these values exactly. A table maps each byte to its two values, low nibble first, packed
        # in one int32.
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.bfloat16)
        pairs = torch.cartesian_prod(values, values).flip(1).view(torch.int32).flatten()
        experts, outputs, groups, group_bytes = blocks.shape
        weights = torch.empty(experts, 2 * groups * group_bytes, outputs, dtype=torch.bfloat16)
        for weight, block, scale in zip(weights, blocks, scales, strict=True):
            unpacked = pairs.index_select(0, block.flatten().int()).view(torch.bfloat16).view(outputs, groups, -1)
            weight.copy_(unpacked.mul_(_scale_values(scale).bfloat16()[..., None]).flatten(1).T)
        return weights


@dataclass(frozen=True)
class Scaled(Quantization):
    """Eight-bit matrices with one scale per block (DeepSeek, Qwen), per row or per tensor."""

    block: tuple[int, int] | None = None

    def dequantized(self, stored: Stored) -> Stored:
        scales = {re.sub(r"_scale(_inv)?$", "", name): name for name in stored if "_scale" in name}
        plain = {
            name: partial(self._read, stored[name], stored[scale])
            for name, scale in scales.items()
            if name != scale and name in stored
        }
        return {**stored, **plain}

    def _read(self, weight: StoredTensor, scale: StoredTensor, rows: slice = ALL) -> Tensor:
        values, scales = weight(rows).float(), _scale_values(scale())
        if values.ndim > 2 and scales.ndim:  # stacked experts
            scales = scales[rows].reshape(-1, *(scales.shape[1:] or (1, 1)))
        elif self.block or scales.numel() > 1:
            height = self.block[0] if self.block else 1
            scales = scales.reshape(len(scales), -1).repeat_interleave(height, 0)[rows][: len(values)]
        if self.block:
            if values.ndim > 2:
                scales = scales.repeat_interleave(self.block[0], 1)[:, : values.shape[1]]
            scales = scales.repeat_interleave(self.block[1], -1)[..., : values.shape[-1]]
        return values.mul_(scales)


@dataclass(frozen=True)
class PackedIntegers(Quantization):
    """compressed-tensors' `pack-quantized` (Kimi K2): symmetric integers in int32, with a scale for each group."""

    width: int = 4

    def dequantized(self, stored: Stored) -> Stored:
        names = [name.removesuffix("_packed") for name in stored if name.endswith(".weight_packed")]
        return {**stored, **{name: partial(self._read, stored, name) for name in names}}

    def _read(self, stored: Stored, name: str, rows: slice = ALL) -> Tensor:
        packed, scales = stored[f"{name}_packed"](rows), stored[f"{name}_scale"](rows)
        columns = int(stored[f"{name}_shape"]()[-1])
        shifts = torch.arange(0, 32, self.width, dtype=torch.int32)
        unsigned = (packed[..., None] >> shifts).bitwise_and_(2**self.width - 1).flatten(-2)[..., :columns]
        values = unsigned.float().sub_(2 ** (self.width - 1))
        groups: Tensor = values.unflatten(-1, (scales.shape[-1], -1))
        return groups.mul_(scales[..., None]).flatten(-2)


def quantization_of(settings: Mapping[str, Any]) -> Quantization | None:
    """Return the format that a `quantization_config` describes, or None if only transformers can load it."""
    skipped = (*(settings.get("modules_to_not_convert") or ()), *(settings.get("ignored_layers") or ()))
    patterns = tuple(map(_pattern, (*skipped, *(settings.get("ignore") or ()))))
    match settings.get("quant_method"):
        case "mxfp4":
            return Mxfp4("MXFP4", 4 + 8 / 32, patterns)
        case "fp8":
            return _scaled("FP8", settings.get("weight_block_size"), patterns)
        case "compressed-tensors":
            return _compressed_tensors(settings, patterns)
    return None


def stored_bytes(skeleton: PreTrainedModel, settings: Mapping[str, Any]) -> int:
    """Return the weights' stored size. Embeddings, the LM head, routers and vectors are not quantised."""
    quantization = quantization_of(settings)
    bits = quantization.bits if quantization else _nominal_bits(settings)
    unquantized = "|".join((_NEVER_QUANTIZED, *(quantization.skipped if quantization else ())))
    total = 0.0
    for name, weight in skeleton.named_parameters():
        is_quantized = bits and weight.ndim > 1 and not re.match(unquantized, name)
        total += weight.numel() * bits / 8 if is_quantized else weight.nbytes
    return round(total)


def _nominal_bits(settings: Mapping[str, Any]) -> float:
    """Return the bits per weight of GPTQ, AWQ or bitsandbytes, with their scales, or 0 if unknown."""
    bits = settings.get("bits") or 4 * settings.get("load_in_4bit", 0) or 8 * settings.get("load_in_8bit", 0)
    return bits + 0.25 if bits else 0


def _compressed_tensors(settings: Mapping[str, Any], skipped: tuple[str, ...]) -> Quantization | None:
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    is_sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if len(schemes) != 1 or is_sparse or settings.get("transform_config"):
        return None
    (scheme,) = schemes
    if not scheme.get("symmetric", True) or scheme.get("actorder") in ("group", "dynamic", True):
        return None
    width, strategy = scheme.get("num_bits", 8), scheme.get("strategy")
    if settings.get("format") == "pack-quantized" and width in (4, 8) and strategy in ("group", "channel"):
        scale_bits = 16 / scheme["group_size"] if strategy == "group" else 0
        return PackedIntegers(f"INT{width}", width + scale_bits, skipped, width)
    if settings.get("format") in ("float-quantized", "int-quantized") and width == 8 and strategy != "group":
        return _scaled("FP8" if scheme.get("type") == "float" else "INT8", scheme.get("block_structure"), skipped)
    return None


def _scaled(name: str, block: list[int] | None, skipped: tuple[str, ...]) -> Scaled:
    if not block:
        return Scaled(name, 8, skipped)
    return Scaled(name, 8 + 32 / math.prod(block), skipped, (block[0], block[1]))


def _pattern(module: str) -> str:
    return module.removeprefix("re:") if module.startswith("re:") else rf"(.*\.)?{module}(\.|$)"


def _scale_values(scales: Tensor) -> Tensor:
    """Return the scales as floats. A uint8 scale is an E8M0 exponent."""
    return torch.exp2(scales.float() - _E8M0_BIAS) if scales.dtype == torch.uint8 else scales.float()
