"""What a tool call gives the model."""

from dataclasses import dataclass

MAX_IMAGES = 16


@dataclass(frozen=True)
class ToolResult:
    text: str
    images: tuple[str, ...] = ()
    """Data URLs."""
    failed: bool = False
    """The tool raised, crashed or ran out of time, and `text` says so."""
