"""Tokenizes an image as its processor does, with a `Patch` in place of each placeholder token."""

import hashlib
import threading
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from cachetools import LRUCache, cached
from PIL import Image

from rnowflow.api import Patch
from rnowflow_plugins.models.vision.decoding import decode
from rnowflow_plugins.models.vision.processor import Processor

_CACHE_BYTES = 128 * 2**20
_PATCH_BYTES = 400


@dataclass(frozen=True, eq=False)
class Picture:
    """The image that a `Patch` belongs to. It holds the encoded file, which is much smaller than the pixels."""

    key: int
    url: str = field(repr=False)
    made_by: str
    """The key from `Processor.register`. A picture moves between processes, and each has its own processor."""
    columns: int | None
    """The patches per row, or None if their positions are one-dimensional."""
    lead: int
    """The number of the image's tokens that precede its first patch."""
    length: int
    """The total number of the image's tokens."""

    @property
    def processor(self) -> Processor:
        return Processor.loaded[self.made_by]

    def model_inputs(self) -> Any:
        return self.processor(decode(self.url))


class ImageTokens:
    """Maps a data URL to all of its image's tokens. It may be called from any thread."""

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.placeholder = processor.placeholder
        self._processor_key = processor.register()
        self._tokens = cached(LRUCache(_CACHE_BYTES, _bytes_held), lock=threading.Lock())(self._read)
        self._layout = cached(LRUCache(256), lock=threading.Lock())(self._lay_out)

    def __call__(self, url: str) -> tuple[int, ...]:
        """Return the image's tokens. Raise ValueError if it is unreadable or too large."""
        return self._tokens(url)

    def _read(self, url: str) -> tuple[int, ...]:
        ids, grid = self._layout(decode(url).size)
        # 52 bits, so that a token survives JSON.
        key = int(hashlib.sha256((self._processor_key + url).encode()).hexdigest()[:13], 16)
        placeholder_id, indexes = self.processor.stock.image_token_id, count()
        picture = Picture(key, url, self._processor_key, grid and grid[1], ids.index(placeholder_id), len(ids))

        def patch(index: int) -> Patch:
            if grid is None:
                return Patch(-1 - key - index, picture, index)
            # With M-RoPE, every patch is offset from the image's start, and text resumes after its longer side.
            is_last = index + 1 == grid[0] * grid[1]
            return Patch(-1 - key - index, picture, index, max(grid) if is_last else 0)

        return tuple(patch(next(indexes)) if token == placeholder_id else token for token in ids)

    def _lay_out(self, size: tuple[int, int]) -> tuple[list[int], tuple[int, int] | None]:
        """Return an image's ids and grid. They depend only on its size, so equal screenshots share the result."""
        inputs = self.processor(Image.new("RGB", size))
        return inputs["input_ids"][0].tolist(), self.processor.architecture.grid(self.processor.stock, inputs)


def _bytes_held(tokens: tuple[int, ...]) -> int:
    url = next(token.image.url for token in tokens if isinstance(token, Patch))
    return len(url) + _PATCH_BYTES * len(tokens)
