"""An image's tokens: the processor's own, with a `Patch` in the place of each placeholder."""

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
    """What a `Patch` knows of its image. It keeps the file and not the pixels, which are many times larger."""

    key: int
    url: str = field(repr=False)
    made_by: str
    """As `Processor.register` gives it. A picture travels between processes, each of which has loaded its own."""
    columns: int | None
    """How many patches make a row, if their positions have a height and a width."""
    lead: int
    length: int
    """How many of its tokens come before the first patch, and how many it has in all."""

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
        self._made_by = processor.register()
        self._tokens = cached(LRUCache(_CACHE_BYTES, _bytes_held), lock=threading.Lock())(self._read)
        self._layout = cached(LRUCache(256), lock=threading.Lock())(self._lay_out)

    def __call__(self, url: str) -> tuple[int, ...]:
        """Raises ValueError for an image that is unreadable or too large."""
        return self._tokens(url)

    def _read(self, url: str) -> tuple[int, ...]:
        ids, grid = self._layout(decode(url).size)
        # 52 bits, so that a token survives JSON.
        key = int(hashlib.sha256((self._made_by + url).encode()).hexdigest()[:13], 16)
        placeholder_id, indexes = self.processor.stock.image_token_id, count()
        picture = Picture(key, url, self._made_by, grid and grid[1], ids.index(placeholder_id), len(ids))

        def patch(index: int) -> Patch:
            if grid is None:
                return Patch(-1 - key - index, picture, index)
            # On a grid, all patches count from the image's start, and text goes on beyond its longer side.
            is_last = index + 1 == grid[0] * grid[1]
            return Patch(-1 - key - index, picture, index, max(grid) if is_last else 0)

        return tuple(patch(next(indexes)) if token == placeholder_id else token for token in ids)

    def _lay_out(self, size: tuple[int, int]) -> tuple[list[int], tuple[int, int] | None]:
        """Only an image's size decides its ids, so a stream of screenshots needs the processor once."""
        inputs = self.processor(Image.new("RGB", size))
        return inputs["input_ids"][0].tolist(), self.processor.architecture.grid(self.processor.stock, inputs)


def _bytes_held(tokens: tuple[int, ...]) -> int:
    url = next(token.image.url for token in tokens if isinstance(token, Patch))
    return len(url) + _PATCH_BYTES * len(tokens)
