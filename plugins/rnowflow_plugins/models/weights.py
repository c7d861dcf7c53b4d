"""Reads single weights, or some of their rows, from a checkpoint's safetensors files."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from rnowflow.api import Refused
from rnowflow_plugins.models.hub import loading
from rnowflow_plugins.models.quantization import ALL, Stored, StoredTensor


class MissingWeight(LookupError):
    """The checkpoint has no tensor for the named weight."""


def stored_tensors(path: str) -> Stored:
    """List a checkpoint's tensors without reading them. The result is empty if it isn't in safetensors."""
    find = partial(cached_file, path, _raise_exceptions_for_missing_entries=False)
    if single := find(SAFE_WEIGHTS_NAME):
        files = [single]
    elif index := find(SAFE_WEIGHTS_INDEX_NAME):
        names = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        files = [str(cached_file(path, name)) for name in names]
    else:
        return {}
    return {name: partial(_read, file, name) for file in files for name in _names_in(file)}


def _names_in(file: str) -> list[str]:
    tensors: Any = safe_open(file, "pt")
    return list(tensors.keys())


def _read(file: str, name: str, rows: slice = ALL) -> Tensor:
    """Read a tensor's rows. The file stays mapped only while the result lives, which bounds resident memory."""
    with safe_open(file, "pt") as tensors:
        tensor: Tensor = tensors.get_tensor(name) if rows == ALL else tensors.get_slice(name)[rows]
    return tensor


@dataclass
class _Conversion:
    """How transformers makes one of a model's tensors, or several at once, from those in the files."""

    first_target: str
    converter: WeightConverter
    sources: dict[str, list[StoredTensor]] = field(default_factory=lambda: defaultdict(list))

    def stacks(self, rows: int) -> bool:
        """Tell whether each row of the result is an expert that the checkpoint stores separately."""
        first, *later_operations = self.converter.operations
        return (
            isinstance(first, MergeModulelist)
            and first.dim == 0
            and all(isinstance(operation, Concatenate) and operation.dim > 0 for operation in later_operations)
            and all(len(tensors) == rows for tensors in self.sources.values())
        )


class WeightReader:
    """Gives a checkpoint's tensors the names, layouts and types that they have in `skeleton`."""

    def __init__(self, path: str, skeleton: PreTrainedModel, stored: Stored) -> None:
        self._path, self._skeleton = path, skeleton
        self._expected = skeleton.state_dict()
        self._plain: dict[str, StoredTensor] = {}
        self._converted: dict[str, _Conversion] = {}
        transforms = get_model_conversion_mapping(skeleton)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for key in sorted(stored, key=dot_natural_key):
            name, pattern = rename_source_key(
                key, renamings, converters, skeleton.base_model_prefix, self._expected
            )
            if name not in self._expected:
                name, pattern = key, None
            if pattern is None:
                self._plain[name] = stored[key]
                continue
            conversion = self._converted.get(name) or _Conversion(name, by_pattern[pattern])
            conversion.sources[pattern].append(stored[key])
            targets = conversion.converter.target_patterns
            self._converted |= {name.replace(targets[0], target): conversion for target in targets}
        # As after `from_pretrained`, saving the model then restores the checkpoint's own layout.
        vars(skeleton)["_weight_conversions"] = [transform for transform in transforms if transform.was_used()]

    def __contains__(self, name: str) -> bool:
        return name in self._plain or name in self._converted

    def alias(self, name: str, tied_to: str) -> None:
        self._plain[name] = partial(self, tied_to)

    def __call__(self, name: str, rows: slice = ALL) -> Tensor:
        expected = self._expected[name]
        shape = expected.shape if rows == ALL else expected[rows].shape
        if not shape.numel():
            return torch.empty(shape, dtype=expected.dtype)
        with loading(self._path), self._reading(name):
            if name in self._plain:
                # The last rows are read to the end, which reveals a tensor that is too long.
                reaches_end = rows != ALL and rows.indices(len(expected))[1] == len(expected)
                tensor = self._cast(name, self._plain[name], slice(rows.start, None) if reaches_end else rows)
            else:
                tensor = self._convert(name, rows)
        if tensor.shape != shape:
            cause = f"{name} in {self._path} doesn't have the shape {tuple(expected.shape)} that its config gives"
            raise Refused(cause, "use the config.json that belongs to these weights")
        return tensor

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (KeyError, RuntimeError) as error:  # a scale or an expert is missing, or has another shape
            cause = f"{name} can't be put together from the tensors in {self._path}: {error!r}"
            raise Refused(cause, "download the model again, or use a copy of it in bfloat16") from error

    def _convert(self, name: str, rows: slice) -> Tensor:
        conversion = self._converted[name]
        stacks = conversion.stacks(len(self._expected[name]))
        converter = copy.deepcopy(conversion.converter)
        for pattern, tensors in conversion.sources.items():
            for tensor in tensors[rows] if stacks else tensors:
                converter.collected_tensors[pattern].append(partial(self._cast, name, tensor))  # type: ignore[arg-type]
        converted = converter.convert(conversion.first_target, model=self._skeleton, config=self._skeleton.config)[
            name
        ]
        result: Tensor = converted[0] if isinstance(converted, list) else converted
        return result if stacks or rows == ALL else result[rows]

    def _cast(self, name: str, stored: StoredTensor, rows: slice = ALL) -> Tensor:
        tensor, dtype = stored(rows), self._expected[name].dtype
        if dtype.is_floating_point and (tensor.itemsize == 1 or not tensor.is_floating_point()):
            cause = f"{self._path} stores {name} as {tensor.dtype}, without scales in a format that is supported"
            raise Refused(cause, "use a copy of the model in bfloat16")
        return tensor.to(dtype)


def open_weights(path: str, skeleton: PreTrainedModel, stored: Stored, dtype: torch.dtype) -> WeightReader:
    """Prepare `skeleton` as `from_pretrained` would, and return a reader for its parameters' values.

    Raise MissingWeight if the checkpoint has no tensor for one of the parameters.
    """
    _prepare(skeleton, dtype)
    reader = WeightReader(path, skeleton, stored)
    _resolve_ties(skeleton, reader)
    saved = skeleton.state_dict()
    buffers = [name for name, _ in skeleton.named_buffers(remove_duplicate=False) if name in saved]
    for name in (*dict(skeleton.named_parameters()), *buffers):
        if name not in reader:
            raise MissingWeight(name)
    for name in buffers:
        _assign(skeleton, name, reader(name).clone())
    return reader


def _prepare(skeleton: PreTrainedModel, dtype: torch.dtype) -> None:
    """Keep the tensors in float32 that the architecture asks for, and compute the buffers that are not saved."""
    for name, tensor in skeleton.state_dict(keep_vars=True).items():
        tensor._is_hf_initialized = True
        for pattern, planned_dtype in skeleton._get_dtype_plan(dtype).items():
            if re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(planned_dtype)
    for name, buffer in list(skeleton.named_non_persistent_buffers(remove_duplicate=False)):
        _assign(skeleton, name, torch.empty_like(buffer, device="cpu"))
    skeleton.initialize_weights()
    skeleton.eval()


def _resolve_ties(skeleton: PreTrainedModel, reader: WeightReader) -> None:
    """Resolve tied weights, either of which may be the stored one. If both are stored and differ, untie them."""
    first_names: dict[Tensor, str] = {}
    for name, weight in list(skeleton.named_parameters(remove_duplicate=False)):
        first = first_names.setdefault(weight, name)
        if first == name or name not in reader:
            continue
        if first not in reader:
            reader.alias(first, name)
        elif not torch.equal(reader(first), reader(name)):
            _assign(skeleton, name, torch.nn.Parameter(torch.empty_like(weight)))
            skeleton.all_tied_weights_keys.pop(name, None)


def _assign(model: PreTrainedModel, name: str, tensor: Tensor) -> None:
    module, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module), attribute, tensor)
