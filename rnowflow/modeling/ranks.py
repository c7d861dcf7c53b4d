"""The processes that train one model together. Alone, a process is a team of one and nothing is sent."""

import math
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, distributed
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

Value = TypeVar("Value")
Meeting = Path | tuple[str, int]
"""A new file, for ranks on one machine. Meeting at an address, torch asks a name server who is there."""

_PATIENCE = timedelta(days=1)  # whoever started the ranks watches for stalls, and can say more about them


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @staticmethod
    def listen(host: str) -> socket.socket:
        """Where the ranks will meet. Left to itself, torch would listen on every address of the machine."""
        return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)

    @classmethod
    def join(cls, rank: int, size: int, meeting: Meeting, listener: socket.socket | None, *, gpus: bool) -> Self:
        """To meet at an address, rank 0 brings the listener."""
        store: Store
        if isinstance(meeting, Path):
            store = FileStore(str(meeting), size)
            store.set_timeout(_PATIENCE)
        else:
            descriptor = listener.detach() if listener else None
            store = TCPStore(*meeting, size, rank == 0, _PATIENCE, master_listen_fd=descriptor)
        backend = "cpu:gloo,cuda:nccl" if gpus else "gloo"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
        return cls(rank, size)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def collect(self, value: Value) -> list[Value]:
        """Every rank's value, in order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        if self.size > 1 and tensors:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([one.numel() for one in tensors]), strict=True):
                tensor.copy_(total.view_as(tensor))

    def own_rows(self, tensor: Tensor) -> slice:
        """The rows of a tensor that this rank holds."""
        if not is_sharded(tensor):
            return slice(None)
        rows = math.ceil(len(tensor) / self.size)
        return slice(self.rank * rows, (self.rank + 1) * rows)

    def assembled(self, part: Tensor, like: Any, receiver: int = 0) -> Tensor:
        """Join the parts of a tensor that is sharded as `like` is. Only `receiver` gets it, in host memory."""
        if is_sharded(like):
            layout = {"shape": like.shape, "stride": like.stride()}
            part = distributed.tensor.DTensor.from_local(
                part, like.device_mesh, like.placements, **layout
            ).full_tensor()
        return part.detach().cpu() if self.rank == receiver else torch.empty(0)


ALONE = Ranks()


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """What this rank holds of it, in the same memory."""
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part
