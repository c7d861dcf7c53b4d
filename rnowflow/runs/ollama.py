"""A Modelfile, with which Ollama prompts a model as it was trained.

Ollama runs Go templates, not Jinja. Left alone it picks the one of its own that looks most alike, or none, and so
loses a default system message, a reasoning mode and the tools. The Go template written here is derived from the
saved one: that is shown conversations of markers, and the text between two markers is what joins such parts.
"""

import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from rnowflow.types import Message, ToolSchema

log = logging.getLogger(__name__)

Render = Callable[[list[Message], list[ToolSchema]], str]
Joints = dict[tuple[str, str], str]
"""The text between two parts of a prompt, by their kinds."""

_TEMPLATE = Path(__file__).with_name("ollama.jinja")
_MARKER = re.compile(r"RNOWFLOW_([a-z]+)_PART")
_TOOL_PROBES = (
    "schema schema user call call result result assistant call result call result assistant user",
    "system schema user call result user",
    "schema user call result",
)

_SCHEMA_FORMS: dict[str, Callable[[ToolSchema], str]] = {
    ".": lambda tool: json.dumps(tool, ensure_ascii=False),
    ".Function": lambda tool: json.dumps(tool["function"], ensure_ascii=False),
}
"""The ways in which templates print a tool, by that part's name in Go."""


def write_modelfile(folder: Path, tools: Sequence[ToolSchema]) -> None:
    """Write it beside the whole model in `folder`, which was trained with `tools`."""
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        generation = json.loads((folder / "generation_config.json").read_bytes())
    except (OSError, ValueError):
        log.debug("No Modelfile is written for a model without transformers' files.", exc_info=True)
        return
    adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]  # then Ollama does so too

    def render(messages: list[Message], schemas: list[ToolSchema]) -> str:
        options = {"tools": schemas or None, "add_generation_prompt": True, "tokenize": False}
        text: str = tokenizer.apply_chat_template(messages, **options)
        return text.removeprefix(tokenizer.bos_token) if adds_bos else text

    if (template := go_template(render, tools)) is None:
        log.warning("There is no Modelfile for Ollama: this chat template can't be written as a Go template.")
        return
    if tools and ".Tools" not in template:
        log.warning(
            "In Ollama this model has no tools: its way of calling them can't be written as a Go template."
        )
    stop_ids = generation.get("eos_token_id", [])
    stops = tokenizer.batch_decode([[token] for token in (stop_ids if isinstance(stop_ids, list) else [stop_ids])])
    lines = [
        "# Make this file with llama.cpp: python convert_hf_to_gguf.py . --outfile model.gguf --outtype f16",
        "# Ollama's own conversion (FROM .) splits some models' text into other tokens than training did.",
        "FROM ./model.gguf",
        f'TEMPLATE """{template}"""',
        *(f'PARAMETER stop """{stop}"""' for stop in (*stops, *generation.get("stop_texts", ())) if stop),
        "# Training has no penalty on repeated tokens, and Ollama's would change even a greedy reply.",
        "PARAMETER repeat_penalty 1",
    ]
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8")


def go_template(render: Render, tools: Sequence[ToolSchema]) -> str | None:
    """None unless a prompt is its parts with fixed text between them. The same test decides on tools."""
    from jinja2 import Environment

    if (joints := _joints(render, ["user assistant user"], {})) is None:
        return None
    as_user = {("start", "system"): joints["start", "user"], ("system", "user"): "\n\n"}
    joints = _joints(render, ["system user"], joints) or joints | as_user
    values: dict[str, Any] = {"joints": joints}
    for form, write in _SCHEMA_FORMS.items():
        if with_tools := _joints(render, _TOOL_PROBES, joints, write):
            values = {"joints": with_tools, "tools": tools, "form": form, "write": write}
    environment = Environment("<%", "%>", "<<", ">>", "<#", "#>", trim_blocks=True, lstrip_blocks=True)
    # A JSON string is a Go string. It never holds three quotes in a row, which would end the Modelfile's value.
    environment.filters["quoted"] = partial(json.dumps, ensure_ascii=False)
    return environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(values)


def _marker(kind: str) -> str:
    return f"RNOWFLOW_{kind}_PART"


def _joints(
    render: Render, probes: Sequence[str], known: Joints, write: Callable[[ToolSchema], str] = _SCHEMA_FORMS["."]
) -> Joints | None:
    """Add the probes' joints to those `known`. None if a part is lost or moved, or if a joint varies."""
    joints, arguments = dict(known), {"key": "value", "count": [1, 2]}
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    schema = {"type": "function", "function": {"name": "f", "description": "Does.", "parameters": parameters}}
    for kinds in map(str.split, probes):
        try:
            text = render(_conversation(kinds, arguments), [schema] * kinds.count("schema"))
        except Exception:  # a template raises whatever it likes at messages that it doesn't take
            return None
        text = text.replace(write(schema), _marker("schema")).replace(json.dumps(arguments), _marker("arguments"))
        pieces = _MARKER.split(text)
        parts = [part for kind in kinds for part in (("call", "arguments") if kind == "call" else (kind,))]
        if pieces[1::2] != parts:
            return None
        start = "tools" if "schema" in kinds else "start"
        for pair, joint in zip(pairwise([start, *parts, "end"]), pieces[::2], strict=True):
            if joints.setdefault(pair, joint) != joint:
                return None
    return joints


def _conversation(kinds: Sequence[str], arguments: Mapping[str, Any]) -> list[Message]:
    messages: list[Message] = []
    for kind in kinds:
        if kind == "call":
            if messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            call = {"type": "function", "function": {"name": _marker(kind), "arguments": arguments}}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind != "schema":
            messages.append({"role": "tool" if kind == "result" else kind, "content": _marker(kind)})
    return messages
