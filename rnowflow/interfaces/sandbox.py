"""The part that isolates what a model writes from the machine that trains it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class BoxOptions:
    project: Path
    """For its `Dockerfile.NAME` and `requirements.txt`. No box may see the folder itself."""
    home: Path
    """The user's rnowflow folder, for caches."""
    network: bool = False
    private: tuple[Path, ...] = ()
    """Files that hold answers, such as the data. An image gets them only if its Dockerfile names them."""


class BoxProcess(ABC):
    """A process in a box. What it writes is untrusted, and is buffered only up to a bound."""

    stdout: asyncio.StreamReader
    """It ends when the process does, or the box. What the process started ends with it.

    `readline` takes lines of up to 1 MiB; read longer ones in pieces.
    """

    @abstractmethod
    async def write(self, data: bytes) -> None:
        """To its standard input. Raises ConnectionError if it has gone."""

    @abstractmethod
    async def kill(self) -> None:
        """End it inside the box, with all that it started. The box's files and the image's servers stay.

        It may be called twice, and never raises: if the process can't be ended, the box is removed.
        """

    @abstractmethod
    def stderr_tail(self) -> str:
        """The last few kilobytes of its standard error; the rest is dropped."""


class Box(ABC):
    """One episode's sandbox. Its methods raise Unavailable if it has been lost.

    The core decides whose fault that is. A box that dies after the model's code has run in it counts against the
    episode, unless it reports an `interruption` or the provider can't make a new box either.
    """

    @abstractmethod
    async def python(self, arguments: Sequence[str]) -> BoxProcess:
        """Start the box's Python, the one with the project's requirements, in a writable working folder."""

    @abstractmethod
    async def connect(self, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """A connection to a port on the box's own loopback. It needs no network, and no Python in the image.

        Raises ConnectionRefusedError if nothing listens there, and Refused if the image offers no way in.
        """

    @abstractmethod
    async def alive(self) -> bool:
        """Tells a process that crashed from a box that was lost. It never raises."""

    @property
    def interruption(self) -> str | None:
        """What has befallen the box from outside, as far as is known: its engine restarted, say."""
        return None

    async def overflow(self) -> str | None:
        """Say how the box outgrew its disk, if it did. It is called after every call, and never raises."""
        return None

    @abstractmethod
    async def close(self) -> None:
        """Run the image's terminate script, and remove the box. It may be called twice, and never raises."""


class BoxProvider(ABC):
    """Makes boxes. None outlives this process, even if that is killed."""

    @abstractmethod
    async def prepare(self, image: str, *, needs_python: bool) -> None:
        """Build or fetch what `create` needs, before training starts. Raises Refused if it can't be had."""

    @abstractmethod
    async def create(self, image: str, environment: Mapping[str, str]) -> Box:
        """A new box, with no host file and no host variable in it. Cancelling it leaves nothing behind."""

    async def wait_out_outage(self, seconds: float) -> bool:
        """Return whether the engine has had an outage since the last call, and was back within `seconds`."""
        return False

    @abstractmethod
    async def close(self) -> None:
        """Remove every box that is left."""


class Sandbox(ABC):
    @abstractmethod
    async def start(self, options: BoxOptions) -> BoxProvider:
        """Raises Refused if this machine can't isolate code this way."""
