"""Chooses a model's device and dtype, and checks that the model fits there."""

from collections.abc import Callable

import torch

from rnowflow.errors import Refused
from rnowflow.interfaces import GIB
from rnowflow.modeling.device import free_memory

_OVERHEAD = 1.15  # the adapter, its optimizer, the cache and the smallest useful micro-batch
_FLOOR = GIB // 2
_QUANTIZED_BYTES = 0.75  # per parameter: 4 bits, their scales, and the unquantised embeddings
_OPTIMIZER_BYTES = 16  # per parameter: the float32 master weight, its gradient and Adam's two moments


def choose_device(name: str, precision: str) -> tuple[torch.device, torch.dtype]:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        cause = f"runtime.device is {name}, but torch sees {torch.cuda.device_count()} CUDA devices"
        raise Refused(cause, "use runtime.device=cpu, or install a CUDA build of torch")
    if precision == "auto":
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bfloat16" if fast else "float32"
    return device, getattr(torch, precision)


def check_fit(
    name: str,
    parameters: int,
    device: torch.device,
    dtype: torch.dtype,
    tuning: str | None,
    *,
    copies: int = 0,
    trained: int = 1,
    devices: int = 1,
    suits_qlora: Callable[[], bool] = lambda: False,
) -> None:
    """Refuse a model that doesn't fit in the device's free memory, and suggest settings under which it would.

    `tuning` is None for a model that is not trained. Full fine-tuning holds `trained` trainable copies of the
    model and `copies` frozen ones, sharded over `devices`.
    """

    def per_parameter(itemsize: int, tuning: str | None = tuning) -> float:
        full = (trained + copies) * itemsize + trained * _OPTIMIZER_BYTES
        return _OVERHEAD / devices * {"full": full, "qlora": _QUANTIZED_BYTES}.get(tuning or "", itemsize)

    def needed(itemsize: int, tuning: str | None = tuning) -> float:
        return parameters * per_parameter(itemsize, tuning) + _FLOOR

    free = free_memory(device)
    if needed(dtype.itemsize) <= free:
        return
    max_parameters = max(0, free - _FLOOR) / per_parameter(dtype.itemsize)
    options = [f"a model of at most {max_parameters / 1e9:.1f} B parameters (`rnowflow --help` lists presets)"]
    if needed(2) <= free:
        options.append("model.dtype=bfloat16")
    lighter = [method for method in ("lora", "qlora") if tuning and needed(dtype.itemsize, method) <= free]
    options += [f"model.tuning={name}" for name in lighter[:1] if name == "lora" or suits_qlora()]
    options.append("GPUs, for which `rnowflow plan --gpus 1x80` shows what fits")
    raise Refused(
        f"{name} has {parameters / 1e9:.1f} B parameters and needs about {needed(dtype.itemsize) / GIB:.1f} GiB "
        f"of memory{f' on each of {devices} devices' * (devices > 1)} in {dtype_name(dtype)}, "
        f"but {free / GIB:.1f} GiB is free on {device}",
        f"try {', or '.join(options)}",
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
