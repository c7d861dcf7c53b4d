"""Refuses to train a model whose gradient would be silently wrong."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from rnowflow.errors import Refused
from rnowflow.modeling.policy import Policy, layers_of
from rnowflow.types import Segment

_FIX = "use a copy of the model in bfloat16, or in MXFP4, FP8 or INT4, which are dequantised for training"
_PROBE = Segment(tokens=(3, 1, 4, 1), sampled=[3], logprobs=[], versions=[])


def check_gradients(policy: Policy) -> None:
    """Check that a gradient passes through one module of each class in the decoder's layers.

    An inference kernel returns a result that is detached from its input. The residual stream still carries a
    gradient past it, so training would go on without any error.
    """
    quantizer = getattr(policy.model, "hf_quantizer", None)
    if quantizer and not quantizer.is_trainable:
        method = quantizer.quantization_config.quant_method
        raise Refused(
            f"this model is quantised with {getattr(method, 'value', method)}, which can't be trained", _FIX
        )

    names = {module: name for name, module in policy.model.named_modules()}
    checked: set[type] = set()

    def check_module(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if type(module) not in checked:
            checked.add(type(module))
            if not _passes_gradient(module, args, kwargs):
                kind = type(module).__name__
                raise Refused(f"no gradient passes through {names[module]} ({kind}), so it can't be trained", _FIX)

    with ExitStack() as hooks, torch.no_grad():
        for layer in layers_of(policy.model.get_decoder()):
            for module in _modules_to_check(layer):
                hooks.enter_context(module.register_forward_pre_hook(check_module, with_kwargs=True))
        policy.states([_PROBE])
    policy.reshard()


def _modules_to_check(layer: nn.Module) -> set[nn.Module]:
    """Return a layer's blocks, and the modules that directly hold its weights.

    A module between those two levels may only select tokens, as an indexer does, and rightly passes no gradient.
    """
    blocks = {block for block in layer.children() if any(True for _ in block.parameters())}
    return blocks | {
        module for module in layer.modules() if module is not layer and list(module.parameters(recurse=False))
    }


def _passes_gradient(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    hidden = args[0] if args else kwargs.get("hidden_states")
    if not (isinstance(hidden, Tensor) and hidden.is_floating_point()):
        return True
    with torch.enable_grad():
        leaf = hidden.detach().requires_grad_()
        if args:
            output = module.forward(leaf.clone(), *args[1:], **kwargs)
        else:
            output = module.forward(**kwargs | {"hidden_states": leaf.clone()})
        outputs = output if isinstance(output, tuple) else (output,)
        result = next((part for part in outputs if isinstance(part, Tensor) and part.is_floating_point()), None)
        if result is None:
            return True
        try:
            return (
                result.requires_grad and torch.autograd.grad(result.sum(), leaf, allow_unused=True)[0] is not None
            )
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # an operator without a derivative
            return False
