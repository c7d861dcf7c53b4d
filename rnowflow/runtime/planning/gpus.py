"""The GPUs that a run is planned for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rnowflow.errors import Refused
from rnowflow.interfaces import GIB
from rnowflow.utils.machine import Machine

_USABLE_SHARE = 0.94  # cards have a little less than their name says, and allocators fragment
_HOST_SHARE = 0.8
_NODE_GPUS = 8
_MAX_GPUS = 1024
_ASSUMED_HOST_GIB = 320
_SPEC = re.compile(r"(?:(\d+)x)?(\d+)x(\d+(?:\.\d+)?)(?:gi?b?)?")

RENTABLE = (
    *("1x24", "1x48", "1x80", "2x80", "4x80", "8x80", "8x141", "16x80", "24x80", "32x80"),
    *("16x141", "24x141", "32x141", "48x141", "64x141", "64x180", "128x180"),
)
"""The GPUs that the planner suggests when a run doesn't fit, roughly in order of price."""


@dataclass(frozen=True, kw_only=True)
class Gpus:
    """GPUs of one size, on one node or several. Sizes are in bytes."""

    count: int
    per_node: int
    memory: int
    host_memory: int
    """Each node's RAM."""
    taken: int = 0
    """The memory that other programs hold on the fullest GPU, or that `runtime.gpu_gib` sets aside."""
    bfloat16: bool = True

    @classmethod
    def parse(cls, text: str, host_gib: float | None = None) -> Self:
        """Parse `8x80`, eight GPUs of 80 GB, or `2x4x80`, two nodes of four. By default a node has eight."""
        match = _SPEC.fullmatch(re.sub(r"\s", "", text.lower()).replace("\N{MULTIPLICATION SIGN}", "x"))
        count = int(match[1] or 1) * int(match[2]) if match else 0
        if not match or not 0 < count <= _MAX_GPUS or not float(match[3]):
            examples = "8x80, or 2x4x80 for two nodes of four"
            fix = f"give their number, up to {_MAX_GPUS}, and the GB of each: {examples}"
            raise Refused(f"--gpus can't be {text!r}", fix)
        return cls(
            count=count,
            per_node=int(match[2]) if match[1] else min(count, _NODE_GPUS),
            memory=int(float(match[3]) * GIB),
            host_memory=int((host_gib or _ASSUMED_HOST_GIB) * GIB),
        )

    @classmethod
    def of(cls, machines: Sequence[Machine], count: int | None, gib: float | None) -> Self:
        """Describe real machines, as if every GPU were the weakest. `count` and `gib` are the config's limits."""
        cards = [card for machine in machines for card in machine.gpus]
        per_node = max(len(machine.gpus) for machine in machines)
        memory, taken = min(card.memory for card in cards), max(card.taken for card in cards)
        if gib:  # an engine's share is of the real card, so memory that may not be used counts as taken
            memory, taken = max(memory, int(gib * GIB)), max(taken, int(_USABLE_SHARE * (memory - gib * GIB)))
        return cls(
            count=count or per_node,
            per_node=per_node,
            memory=memory,
            host_memory=min(machine.memory for machine in machines),
            taken=taken,
            bfloat16=all(card.bfloat16 for card in cards),
        )

    @property
    def usable(self) -> int:
        return int(_USABLE_SHARE * self.memory) - self.taken

    @property
    def usable_on_host(self) -> int:
        return int(_HOST_SHARE * self.host_memory)

    def __str__(self) -> str:
        return f"{self.count}x{self.memory / GIB:.0f} GB"
