"""Faster forward and backward passes for the layers that hold nearly all of the arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rnowflow.modeling.cpu.products import Factors, adapters_of, has_onednn, project, project_back


def has_tensor_cores(weight: Tensor) -> bool:
    """Whether products with `weight` are taken in bfloat16 on a GPU, which sums them in float32."""
    return (
        weight.is_cuda
        and weight.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(weight.device) >= (8, 0)
    )


def plain_lora_layers(model: nn.Module) -> list[lora.Linear]:
    """The layers that compute exactly `base(x) + scale * B(A(x))`."""
    return [layer for layer in model.modules() if _is_plain_lora(layer)]


def factors_of(layer: Any) -> Factors | None:
    """Of a linear layer, with or without a plain adapter. None for any other."""
    if type(layer) is nn.Linear:
        return Factors(layer.weight, layer.bias)
    return Factors(*lora_factors(layer)) if _is_plain_lora(layer) else None


def _is_plain_lora(layer: nn.Module) -> TypeGuard[lora.Linear]:
    return type(layer) is lora.Linear and not layer.lora_variant and not any(layer.lora_bias.values())


def lora_factors(layer: Any) -> tuple[Tensor, Tensor | None, Tensor, Tensor, float]:
    """The base weight as (out, in), its bias, A, B and the scale."""
    (name,) = layer.active_adapters
    base = layer.get_base_layer()
    weight = base.weight.T if layer.fan_in_fan_out else base.weight
    return weight, base.bias, layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]


def fuse_linear_layers(model: Any) -> None:
    """Replace the forward pass of the LoRA layers and the head. Their weights and names stay as they are."""
    for layer in plain_lora_layers(model):
        if has_onednn(layer.weight):
            vars(layer)["forward"] = partial(_frozen_forward, layer)
        elif has_tensor_cores(layer.weight):
            vars(layer)["forward"] = partial(_mixed_forward, layer)
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and has_onednn(head.weight) and not head.weight.requires_grad:
        vars(head)["forward"] = partial(_frozen_forward, head)
    elif type(head) is nn.Linear and has_tensor_cores(head.weight):
        vars(head)["forward"] = partial(_wide_forward, head)


def _frozen_forward(layer: nn.Module, inputs: Tensor) -> Tensor:
    factors = factors_of(layer)
    assert factors is not None
    output = _apply(inputs.flatten(0, -2).contiguous(), factors, *adapters_of([factors]))
    return output.view(*inputs.shape[:-1], output.shape[-1])


def _mixed_forward(layer: lora.Linear, inputs: Tensor) -> Tensor:
    outputs = _apply_mixed(inputs.flatten(0, -2), *lora_factors(layer))
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _wide_forward(head: nn.Linear, inputs: Tensor) -> Tensor:
    logits = _apply_wide(inputs.flatten(0, -2), head.weight).view(*inputs.shape[:-1], len(head.weight))
    return logits if head.bias is None else logits + head.bias


class _Linear(torch.autograd.Function):
    """A frozen weight plus an optional low-rank update, added in place instead of through temporaries."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: Factors, *_: Tensor) -> Tensor:
        (output,), low = project(rows, [layer])
        ctx.layer = layer
        ctx.save_for_backward(rows[:0] if low is None else rows, low)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, low = ctx.saved_tensors
        grad_rows, of_adapter = project_back([grad], rows, low, [ctx.layer], to_rows=ctx.needs_input_grad[0])
        return grad_rows, None, *of_adapter


class _MixedLinear(torch.autograd.Function):
    """A bfloat16 weight and a float32 adapter, which is rounded for the products but gets float32 gradients.

    The update is written first and the large product is added onto it, so their sum is rounded once.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        a, b = a.to(weight.dtype), b.to(weight.dtype)
        low = rows @ a.T
        ctx.scale = scale
        ctx.save_for_backward(weight, rows, low, a, b)
        if bias is None:
            return (low @ b.T).addmm_(rows, weight.T, beta=scale)
        return torch.addmm(bias, low, b.T, alpha=scale).addmm_(rows, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, rows, low, a, b = ctx.saved_tensors
        grad = grad.contiguous()
        grad_low = (grad @ b).mul_(ctx.scale)
        grad_rows = (grad_low @ a).addmm_(grad, weight) if ctx.needs_input_grad[0] else None
        grad_a, grad_b = _wide_product(grad_low.T, rows), _wide_product(grad.T, low).mul_(ctx.scale)
        return grad_rows, None, None, grad_a, grad_b, None


class _WideLinear(torch.autograd.Function):
    """A bfloat16 head with float32 logits. Rounding a logit of 20 would move its probability by up to 6%."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight, rows if weight.requires_grad else None)
        return _wide_product(rows, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        weight, rows = ctx.saved_tensors
        grad = grad.to(weight.dtype)
        return grad @ weight, None if rows is None else grad.T @ rows


_apply: Callable[..., Tensor] = _Linear.apply
_apply_mixed: Callable[..., Tensor] = _MixedLinear.apply
_apply_wide: Callable[..., Tensor] = _WideLinear.apply


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    if not left.numel():
        return (left @ right).float()
    return torch.mm(left, right, out_dtype=torch.float32)
