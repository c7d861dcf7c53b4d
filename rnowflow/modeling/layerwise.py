"""Runs or rewrites a model one layer at a time, on a machine that can't hold all of it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rnowflow.errors import Refused
from rnowflow.interfaces import ModelFamily
from rnowflow.modeling.deferred import is_deferred, load_deferred, reader_of
from rnowflow.modeling.frozen import load_frozen
from rnowflow.modeling.policy import layers_of

_CPU = torch.device("cpu")


class LayerwiseModel:
    """A frozen float32 model whose layers' weight matrices stay in their files until they are needed."""

    def __init__(self, family: ModelFamily, path: str, *, quantized: bool = False) -> None:
        """With `quantized`, the weights take the values that QLoRA's 4-bit quantisation rounds them to."""
        self.model = _open(family, path)
        self.layers: list[nn.Module] = list(layers_of(self.model.get_decoder()))
        self._readers: dict[Tensor, Callable[[], Tensor]] = {
            weight: reader_of(weight) for weight in self.model.parameters() if is_deferred(weight)
        }
        if quantized:
            for name, packed in load_frozen(family, path, _CPU, torch.float32, quantized=True).named_parameters():
                if hasattr(packed, "quant_state"):
                    weight = self.model.get_parameter(name)
                    self._readers[weight] = partial(_dequantized, packed, self._is_transposed(name))
        matrices = {weight for layer in self.layers for weight in layer.parameters() if weight.ndim > 1}
        self.load(weight for weight in self.model.parameters() if weight not in matrices)

    def load(self, weights: Iterable[Tensor]) -> None:
        """Read these weights, and keep them in memory."""
        for weight in weights:
            if read := self._readers.pop(weight, None):
                weight.data = read().clone()  # it may be a view of the file

    @contextmanager
    def resident(self, layer: nn.Module) -> Iterator[None]:
        """Hold the layer's weights in memory during the block."""
        placeholders = {weight: weight.data for weight in layer.parameters() if weight in self._readers}
        for weight in placeholders:
            weight.data = self._readers[weight]().clone()
        try:
            yield
        finally:
            for weight, placeholder in placeholders.items():
                weight.data = placeholder

    def logprobs(self, tokens: Tensor) -> Tensor:
        """Return the next-token log-probabilities after each token, as (tokens, vocabulary)."""
        with ExitStack() as hooks, ExitStack() as current:

            def enter(layer: nn.Module, _: object) -> None:
                current.close()
                current.enter_context(self.resident(layer))

            for layer in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(enter))
            logits: Tensor = self.model.eval()(input_ids=tokens[None], use_cache=False).logits
        return logits[0].float().log_softmax(-1)

    def _is_transposed(self, name: str) -> bool:
        """GPT-2's Conv1D layers store their weights transposed, and their 4-bit replacements don't."""
        return not isinstance(self.model.get_submodule(name.rpartition(".")[0]), nn.Linear)


def _open(family: ModelFamily, path: str) -> PreTrainedModel:
    try:
        return load_deferred(family, path, torch.float32)
    except Refused:  # either only transformers can read this format, or the next line explains what is wrong
        model = load_frozen(family, path, _CPU, torch.float32, quantized=False)
    try:
        model.dequantize(torch.float32)
    except NotImplementedError as error:
        raise Refused(f"{path} is quantised in a form that can't be undone", "remove --merge") from error
    return model


def _dequantized(packed: Any, transposed: bool) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    values: Tensor = dequantize_4bit(packed.data, packed.quant_state).float()
    return values.T if transposed else values
