"""Identifies a base model's weights: local ones by a fingerprint, and those on the Hub by a commit."""

import hashlib
import json
import logging
import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rnowflow.errors import Refused
from rnowflow.utils.textfiles import display_path

log = logging.getLogger(__name__)

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_OTHER_EXPORTS = ["*/*.json", "*/*.txt", "*/*.model"]
_SAMPLED_BYTES = 128 * 2**20
_BLOCK_BYTES = 16 * 2**10


def fingerprint(folder: Path) -> str:
    """Hash the weights in `folder`, reading about 128 MiB however large they are.

    Every tensor is sampled, evenly along its length, so a model that differs in a few layers is told apart.
    A safetensors checkpoint has the same fingerprint however it is sharded.
    """
    digest = hashlib.sha256()
    try:
        tensors = sorted(tensor for file in _local_weights(folder) for tensor in _tensors(file))
        total = sum(size for *_, size in tensors)
        for label, file, start, size in tensors:
            digest.update(f"{label} {size}".encode())
            with file.open("rb", buffering=0) as stream:
                for offset in _sampled_offsets(size, _SAMPLED_BYTES / max(total, 1)):
                    digest.update(os.pread(stream.fileno(), min(_BLOCK_BYTES, size - offset), start + offset))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Refused(
            f"this model's weights can't be read: {error}", "copy the model again", display_path(folder)
        ) from error
    return digest.hexdigest()[:32]


def hub_commit(repo: str, revision: str | None) -> str:
    """Resolve a branch or tag to a commit. Without a connection, the cache's last answer is used."""
    with _fetching(repo, revision):
        return _cached_snapshot(repo, revision).name


def hub_snapshot(repo: str, revision: str, *, with_weights: bool) -> Path:
    """Download a revision's config and tokenizer, and its weights if asked, and return their folder."""
    from huggingface_hub import constants

    with _fetching(repo, revision):
        folder = _cached_snapshot(repo, revision)
        if constants.HF_HUB_OFFLINE:
            return folder
        try:
            _download(repo, folder, _SMALL_FILES, progress=False)
        except OSError:  # Without a connection, the files that are already cached may be enough.
            if not any(folder.glob("tokenizer*")):
                raise
        if with_weights and not _has_weights(folder):
            log.info("Downloading %s to %s. That happens only once.", repo, constants.HF_HUB_CACHE)
            for name in _WEIGHT_FILES:  # A repository often holds several formats, and one is enough.
                if not _has_weights(folder):
                    files = [str(file.relative_to(folder)) for file in _shards(folder, name)]
                    _download(repo, folder, files, progress=sys.stderr.isatty())
    return folder


def _download(repo: str, snapshot: Path, patterns: list[str], *, progress: bool) -> None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    with ExitStack() as stack:
        if not (progress or are_progress_bars_disabled()):
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        snapshot_download(repo, revision=snapshot.name, allow_patterns=patterns, ignore_patterns=_OTHER_EXPORTS)


def _has_weights(folder: Path) -> bool:
    return any(all(map(Path.is_file, _shards(folder, name))) for name in _WEIGHT_FILES)


def _cached_snapshot(repo: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repo, "config.json", revision=revision)).parent


@contextmanager
def _fetching(repo: str, revision: str | None) -> Iterator[None]:
    """Turn any error of the Hub's client into a refusal that names the model."""
    try:
        yield
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        name = f"{repo} at revision {revision}" if revision else repo
        fix = "check the name and the connection; a gated model needs HF_TOKEN, in the shell or in .env"
        raise Refused(f"the model {name} can't be loaded: {reason}", fix) from error


def _shards(folder: Path, name: str) -> list[Path]:
    """Return the files that hold the weights in the format of `name`, whether or not they exist."""
    index = folder / f"{name}.index.json"
    if (folder / name).is_file() or not index.is_file():
        return [folder / name]
    return [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def _local_weights(folder: Path) -> list[Path]:
    """Return the files that transformers would load or, for a family with its own format, every large file."""
    for name in _WEIGHT_FILES:
        if (files := _shards(folder, name))[0].is_file():
            return files
    return [file for file in folder.iterdir() if file.is_file() and file.stat().st_size > 2**20]


def _tensors(file: Path) -> list[tuple[str, Path, int, int]]:
    """Return each tensor's label, file, offset and size. A file that isn't safetensors counts as one tensor."""
    size = file.stat().st_size
    if file.suffix == ".safetensors":
        with suppress(ValueError), file.open("rb") as stream:  # The loader reports a damaged header better.
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length if length < size else 0))
            header.pop("__metadata__", None)
            return [
                (f"{name} {tensor['dtype']} {tensor['shape']}", file, 8 + length + begin, end - begin)
                for name, tensor in header.items()
                for begin, end in [tensor["data_offsets"]]
            ]
    return [(file.name, file, 0, size)]


def _sampled_offsets(size: int, share: float) -> list[int]:
    """Return the offsets of evenly spaced blocks that cover at least `share` of `size` bytes."""
    blocks = math.ceil(size / _BLOCK_BYTES)
    count = min(blocks, math.ceil(blocks * share))
    return [(2 * index + 1) * blocks // (2 * count) * _BLOCK_BYTES for index in range(count)]
