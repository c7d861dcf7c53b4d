"""Tells from a model's output layer whether it has learned a token, without loading the model."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# The output layer, or else the input embedding that it is tied to.
_LAYERS = (r"(^|\.)(lm_head|embed_out)\.weight$", r"(^|\.)(embed_tokens|wte|word_embeddings|embeddings?)\.weight$")
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_SNAPSHOT = re.compile(r"models--([^/]+)/snapshots/([^/]+)$")
_BLOCK_ROWS, _BLOCKS = 32, 4
# Thresholds on distances, relative to a typical row's distance from the mean row. SmolLM2-135M's <|im_end|> is
# 0.02 from the row of an unused token before instruction tuning, and 0.21 after.
_NEAR_DUPLICATE, _EXACT_DUPLICATE, _NEAR_MEAN_OR_ZERO = 0.1, 0.001, 0.4


def is_untrained(model: str, token: int, *, declared: bool) -> bool:
    """Tell whether a token's row in the output layer looks like that of a token never seen in training.

    A token is `declared` if the model's generation config stops at it. It then counts as untrained only if its row
    is zero or duplicates another, and the Hub is not contacted. Weights that are not in safetensors files are
    assumed to be trained.
    """
    if declared and _hub_revision(model):
        return False
    if not (rows := _read_rows(model, token)):
        return False
    row, neighbours, typical = rows
    mean = typical.mean(0)
    spread = (typical - mean).norm(dim=1).median()
    nearest = (neighbours - row).norm(dim=1).min() / spread
    if declared:
        return bool(nearest < _EXACT_DUPLICATE or not row.any())
    size = min((row - mean).norm() / spread, row.norm() / typical.norm(dim=1).median())
    return bool(nearest < _NEAR_DUPLICATE or size < _NEAR_MEAN_OR_ZERO)


def _read_rows(model: str, token: int) -> tuple[Tensor, Tensor, Tensor] | None:
    """Read a token's row, the rows of the other special tokens near it, and a sample of ordinary rows.

    safetensors' own reader needs the whole file, and nothing large may be downloaded before a run is planned.
    """
    import torch

    try:
        with _open_model_file(model, _file_of_output_layer(model)) as file:
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(header_size, 2**26)))
            layer = header[_output_layer(list(header))]
            (count, width), dtype = layer["shape"], getattr(torch, _DTYPES[layer["dtype"]])

            def rows(start: int, stop: int) -> Tensor:
                start, stop, size = max(start, 0), min(stop, count), width * dtype.itemsize
                file.seek(8 + header_size + layer["data_offsets"][0] + start * size)
                data = bytearray(file.read((stop - start) * size))
                return torch.frombuffer(data, dtype=dtype).view(-1, width).float()

            near = rows(token - _BLOCK_ROWS, token + _BLOCK_ROWS)
            index = min(token, _BLOCK_ROWS)
            starts = [count * (2 * block + 1) // (2 * _BLOCKS + 1) for block in range(_BLOCKS)]
            typical = torch.cat([rows(start, start + _BLOCK_ROWS) for start in starts])
            return near[index], torch.cat([near[:index], near[index + 1 :]]), typical
    except (FileNotFoundError, KeyError, ValueError):
        return None  # loading the model will say what is wrong with a broken file


def _file_of_output_layer(model: str) -> str:
    if _local_file(model, _FILE):
        return _FILE
    try:
        with _open_model_file(model, _INDEX) as file:
            shards = json.load(file)["weight_map"]
    except FileNotFoundError:
        return _FILE
    return str(shards[_output_layer(list(shards))])


def _output_layer(names: list[str]) -> str:
    return next((name for pattern in _LAYERS for name in names if re.search(pattern, name)), "")


def _hub_revision(model: str) -> tuple[str, str] | None:
    """Return the repository and revision of a Hub id, or of its folder in the Hub's cache."""
    if snapshot := _SNAPSHOT.search(Path(model).as_posix()):
        return snapshot[1].replace("--", "/"), snapshot[2]
    return None if Path(model).is_dir() else (model, "main")


def _local_file(model: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    hub = _hub_revision(model)
    cached = try_to_load_from_cache(hub[0], name, revision=hub[1]) if hub else None
    path = Path(cached) if isinstance(cached, str) else Path(model, name)
    return path if path.is_file() else None


@contextmanager
def _open_model_file(model: str, name: str) -> Iterator[IO[bytes]]:
    from httpx2 import TransportError
    from huggingface_hub import HfFileSystem, constants

    if path := _local_file(model, name):
        with path.open("rb") as file:
            yield file
    elif (hub := _hub_revision(model)) and not constants.HF_HUB_OFFLINE:
        try:
            with HfFileSystem().open(f"{hub[0]}@{hub[1]}/{name}", "rb", cache_type="none") as remote:
                yield remote
        except TransportError as error:
            raise ConnectionError(f"the Hub doesn't answer: {error}") from error
    else:
        raise FileNotFoundError(name)
