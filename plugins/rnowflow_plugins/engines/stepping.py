"""The asynchronous front end of a local engine: requests arrive at any time, and one task steps the decoder."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from torch import Tensor

from rnowflow.api import Completion, Request, Sampler
from rnowflow.modeling import compute, turn_to_compute
from rnowflow_plugins.engines.generation import Generation


class Decoder(Protocol):
    """The synchronous core of an engine, which runs on the compute thread."""

    @property
    def busy(self) -> bool: ...

    def step(self, arrived: Sequence[Generation]) -> list[Generation]:
        """Queue the new generations, run one prefill or decode step, and return the generations that ended."""


class SteppingSampler(Sampler):
    """A sampler that steps its `Decoder` while there are requests, and loads new weights between them."""

    _decoder: Decoder

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        self._version = 0
        self._arrived: list[Generation] = []
        self._results: dict[Generation, asyncio.Future[None]] = {}
        self._stepper: asyncio.Task[None] | None = None
        self._weights_in_use = asyncio.Lock()
        self._admitting = asyncio.Lock()

    async def generate(self, request: Request) -> Completion:
        generation = Generation(request, self._decode)
        await self._submit(generation)
        return generation.completion()

    async def update(self, weights: Mapping[str, Tensor], version: int) -> None:
        async with self._admitting, self._weights_in_use:
            await compute(self._load_weights, weights)
            self._version = version

    async def close(self) -> None:
        if self._stepper:
            self._stepper.cancel()

    @abstractmethod
    def _load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load new weights and drop every cached prefix. No request is in flight."""

    @abstractmethod
    def _recover_from(self, error: Exception) -> Exception:
        """Drop every generation after a failed step, and return the error to raise in their callers."""

    async def _submit(self, generation: Generation) -> None:
        """Queue a generation, and wait until it has ended."""
        async with self._admitting:  # or a steady stream of requests would keep new weights waiting for ever
            self._results[generation] = done = asyncio.get_running_loop().create_future()
            self._arrived.append(generation)
            if self._stepper is None or self._stepper.done():
                self._stepper = asyncio.create_task(self._step_until_idle())
        try:
            await done
        finally:
            generation.abandoned = True
            del self._results[generation]
        if generation.error:
            raise generation.error

    async def _step_until_idle(self) -> None:
        async with self._weights_in_use, turn_to_compute():
            try:
                while self._arrived or self._decoder.busy:
                    arrived, self._arrived = self._arrived, []
                    for generation in await compute(self._decoder.step, arrived):
                        generation.version = self._version
                        if (done := self._results.get(generation)) and not done.done():
                            done.set_result(None)
            except Exception as error:
                self._arrived, reported = [], self._recover_from(error)
                for done in self._results.values():
                    if not done.done():
                        done.set_exception(reported)
