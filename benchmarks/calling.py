"""`model.family=calling`: a plugin that parses every completion as the same tool call.

SmolLM2 seldom writes a tool call, and timings need every episode to do the same work.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rnowflow.api import ChatFormat, ChatOptions, Message, ModelFamily
from rnowflow_plugins.models.causal_lm import CausalLM


def as_call(text: str, arguments: object = '{"order": "12345"}') -> Message:
    call = {"type": "function", "function": {"name": "find_order", "arguments": arguments}}
    return {"role": "assistant", "content": text, "tool_calls": [call]}


@dataclass(frozen=True, kw_only=True)
class Calling(CausalLM):
    """A causal language model whose chat format finds a call of `find_order` in every completion."""

    def load_format(self, path: str, options: ChatOptions) -> ChatFormat:
        chat = super().load_format(path, options)

        def parse(prompt: Any, sampled: Any, tools: Any = ()) -> Message:
            return as_call(chat.decode(sampled))

        vars(chat)["parse"] = parse
        return chat


def rnowflow_models() -> dict[str, type[ModelFamily]]:
    return {"calling": Calling}


def install(scratch: Path) -> None:
    """Register this plugin for the subprocesses that this process starts afterwards."""
    (info := scratch / "calling" / "calling-0.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: calling\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[rnowflow]\ncalling = {__name__}\n")
    folders = info.parent, Path(__file__).parent.parent
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, folders))
