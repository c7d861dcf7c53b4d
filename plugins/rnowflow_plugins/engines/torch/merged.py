"""Gives a sampler's model the quickest products that its precision and the memory allow."""

from typing import Any

from torch import nn

from rnowflow.modeling import GatedLayer, Policy, free_memory, has_tensor_cores, lora_factors, plain_lora_layers
from rnowflow_plugins.engines.torch.packed import Packed, PackedLayer


class MergedWeights:
    """Takes over the forward pass of a model's LoRA layers and head. The base weights are only read.

    It copies them only if the model is float32 and a copy fits easily: in bfloat16, adding a small update to a
    weight rounds it away. On a GPU the adapter is then held in bfloat16, as its products would round it anyway.
    """

    def __init__(self, policy: Policy) -> None:
        model: Any = policy.model
        self._products: list[Packed] = []
        adapted, head = plain_lora_layers(model), model.get_output_embeddings()
        for layer in adapted:
            if has_tensor_cores(layer.weight):
                for factor in lora_factors(layer)[2:4]:
                    factor.data = factor.data.to(layer.weight.dtype)
        if model.dtype.itemsize != 4 or 4 * sum(one.nbytes for one in model.parameters()) > free_memory(
            model.device
        ):
            return

        gated = [module for module in model.modules() if isinstance(vars(module).get("forward"), GatedLayer)]
        for module in gated:
            vars(module)["forward"] = packed = PackedLayer(vars(module)["forward"])
            self._products += packed.products
        trained = set(map(id, policy.adapter_weights().values()))
        for layer in [*([] if gated else adapted), *[head] * (type(head) is nn.Linear)]:
            vars(layer)["forward"] = product = Packed([layer], frozen=id(layer.weight) not in trained)
            self._products.append(product)

    def refresh(self) -> None:
        for product in self._products:
            product.refresh()
