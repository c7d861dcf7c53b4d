"""Faster forward and backward passes for LoRA layers and the LM head, which do nearly all of the arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rnowflow.modeling.cpu.matmul import Factors, has_onednn, linear_backward, linear_forward, lora_weights


def has_tensor_cores(weight: Tensor) -> bool:
    """Return whether matmuls with `weight` run in bfloat16 on a GPU's tensor cores, accumulating in float32."""
    return (
        weight.is_cuda
        and weight.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(weight.device) >= (8, 0)
    )


def plain_lora_layers(model: nn.Module) -> list[lora.Linear]:
    """Return the LoRA layers that compute exactly `base(x) + scale * B(A(x))`."""
    return [layer for layer in model.modules() if _is_plain_lora(layer)]


def factors_of(layer: Any) -> Factors | None:
    """Return the weights of an `nn.Linear` or of a plain LoRA layer, and None for any other layer."""
    if type(layer) is nn.Linear:
        return Factors(layer.weight, layer.bias)
    return Factors(*lora_factors(layer)) if _is_plain_lora(layer) else None


def _is_plain_lora(layer: nn.Module) -> TypeGuard[lora.Linear]:
    return type(layer) is lora.Linear and not layer.lora_variant and not any(layer.lora_bias.values())


def lora_factors(layer: Any) -> tuple[Tensor, Tensor | None, Tensor, Tensor, float]:
    """Return a LoRA layer's base weight as (out, in), its bias, A, B and the scale."""
    (name,) = layer.active_adapters
    base = layer.get_base_layer()
    weight = base.weight.T if layer.fan_in_fan_out else base.weight
    return weight, base.bias, layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]


def fuse_linear_layers(model: Any) -> None:
    """Replace the forward pass of the LoRA layers and the LM head. Their weights and names stay as they are."""
    for layer in plain_lora_layers(model):
        if has_onednn(layer.weight):
            vars(layer)["forward"] = partial(_cpu_forward, layer)
        elif has_tensor_cores(layer.weight):
            vars(layer)["forward"] = partial(_mixed_forward, layer)
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and has_onednn(head.weight) and not head.weight.requires_grad:
        vars(head)["forward"] = partial(_cpu_forward, head)
    elif type(head) is nn.Linear and has_tensor_cores(head.weight):
        vars(head)["forward"] = partial(_head_forward, head)


def _cpu_forward(layer: nn.Module, inputs: Tensor) -> Tensor:
    factors = factors_of(layer)
    assert factors is not None
    output = _cpu_linear(inputs.flatten(0, -2).contiguous(), factors, *lora_weights([factors]))
    return output.view(*inputs.shape[:-1], output.shape[-1])


def _mixed_forward(layer: lora.Linear, inputs: Tensor) -> Tensor:
    outputs = _mixed_linear(inputs.flatten(0, -2), *lora_factors(layer))
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _head_forward(head: nn.Linear, inputs: Tensor) -> Tensor:
    logits = _float32_head(inputs.flatten(0, -2), head.weight).view(*inputs.shape[:-1], len(head.weight))
    return logits if head.bias is None else logits + head.bias


class _CpuLinear(torch.autograd.Function):
    """A frozen float32 linear layer on a CPU. Its optional LoRA update is added in place, with no temporary."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: Factors, *_: Tensor) -> Tensor:
        (output,), low_rank = linear_forward(inputs, [layer])
        ctx.layer = layer
        ctx.save_for_backward(inputs[:0] if low_rank is None else inputs, low_rank)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, low_rank = ctx.saved_tensors
        grad_inputs, adapter_grads = linear_backward(
            [grad], inputs, low_rank, [ctx.layer], needs_input_grad=ctx.needs_input_grad[0]
        )
        return grad_inputs, None, *adapter_grads


class _MixedLinear(torch.autograd.Function):
    """A bfloat16 linear layer with a float32 adapter, rounded for the matmuls but with float32 gradients.

    The LoRA update is written first and the base matmul accumulates onto it, so their sum is rounded only once.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor, scale: float
    ) -> Tensor:
        lora_a, lora_b = lora_a.to(weight.dtype), lora_b.to(weight.dtype)
        low_rank = inputs @ lora_a.T
        ctx.scale = scale
        ctx.save_for_backward(weight, inputs, low_rank, lora_a, lora_b)
        if bias is None:
            return (low_rank @ lora_b.T).addmm_(inputs, weight.T, beta=scale)
        return torch.addmm(bias, low_rank, lora_b.T, alpha=scale).addmm_(inputs, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, inputs, low_rank, lora_a, lora_b = ctx.saved_tensors
        grad = grad.contiguous()
        grad_low_rank = (grad @ lora_b).mul_(ctx.scale)
        grad_inputs = (grad_low_rank @ lora_a).addmm_(grad, weight) if ctx.needs_input_grad[0] else None
        grad_a, grad_b = (
            _float32_matmul(grad_low_rank.T, inputs),
            _float32_matmul(grad.T, low_rank).mul_(ctx.scale),
        )
        return grad_inputs, None, None, grad_a, grad_b, None


class _Float32Head(torch.autograd.Function):
    """A bfloat16 LM head with float32 logits. Rounding a logit of 20 would move its probability by up to 6%."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight, inputs if weight.requires_grad else None)
        return _float32_matmul(inputs, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        weight, inputs = ctx.saved_tensors
        grad = grad.to(weight.dtype)
        return grad @ weight, None if inputs is None else grad.T @ inputs


_cpu_linear: Callable[..., Tensor] = _CpuLinear.apply
_mixed_linear: Callable[..., Tensor] = _MixedLinear.apply
_float32_head: Callable[..., Tensor] = _Float32Head.apply


def _float32_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two bfloat16 matrices, and return the float32 accumulator without rounding it."""
    if not left.numel():
        return (left @ right).float()
    return torch.mm(left, right, out_dtype=torch.float32)
