"""Helpers that the loaders of weights and of tokenizers share."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rnowflow.api import Refused


def base_of(path: str) -> str:
    """Return an adapter's base model, or `path` itself. An adapter's folder holds a tokenizer, but no config."""
    if (file := Path(path, "adapter_config.json")).is_file():
        return str(json.loads(file.read_bytes())["base_model_name_or_path"])
    return path


def has_vision_tower(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


@contextmanager
def loading(path: str) -> Iterator[None]:
    """Turn the errors of a failed load into a refusal that names the model."""
    from safetensors import SafetensorError
    from transformers.utils.logging import set_tqdm_hook

    # This hides transformers' progress bars. A download's bars come from huggingface_hub, and stay.
    set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        fix = "check the name and the connection; a gated model needs HF_TOKEN, in the shell or in .env"
        raise Refused(f"the model {path} can't be loaded: {reason}", fix) from error
