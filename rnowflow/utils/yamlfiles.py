"""Reads a config.yml into plain values, remembering the line of every key."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node

from rnowflow.errors import Refused
from rnowflow.utils.textfiles import display_path, read_text

MAX_CHARACTERS = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 10_000

_TOO_LARGE = f"the file nests deeper than {MAX_DEPTH} levels or holds more than {MAX_VALUES:,} values"


@dataclass
class YamlFile:
    """A YAML mapping as plain values, with the file's name for messages."""

    file: str
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    """The line of each dotted key."""


def read_yaml(path: Path) -> YamlFile:
    """Read a mapping. Raise `Refused`, with the line, if the file is invalid or absurdly large."""
    text, layer = read_text(path, MAX_CHARACTERS), YamlFile(display_path(path))
    try:
        _check_depth(text)
        values = _plain(_yaml().load(text), depth=0, budget=[MAX_VALUES])
        _record_lines(_yaml().compose(text), "", layer.lines)
    except OverflowError:
        raise Refused(_TOO_LARGE, "simplify it", layer.file) from None
    except (YAMLError, ValueError, TypeError) as error:
        raise _syntax_refusal(error, text, layer.file) from error
    if not isinstance(values, dict):
        cause = "the file is empty" if values is None else "the file must hold `key: value` lines"
        raise Refused(cause, "set dataset_type, data.batch_size, model.path and trainer.num_epochs", layer.file, 1)
    layer.values = values
    return layer


def to_yaml(values: Any) -> str:
    yaml, text = _yaml(), io.StringIO()
    yaml.default_flow_style, yaml.width = False, 1 << 20
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(values, text)
    return text.getvalue()


def _yaml() -> YAML:
    return YAML(typ="safe", pure=True)  # YAML 1.2, in which 1e-4 is a number


def _check_depth(text: str) -> None:
    """Check the nesting on the parser's events, since loading a deeply nested file would overflow the stack."""
    depth = 0
    for event in _yaml().parse(text):
        name = type(event).__name__
        depth += name in ("MappingStartEvent", "SequenceStartEvent")
        depth -= name in ("MappingEndEvent", "SequenceEndEvent")
        if depth > MAX_DEPTH:
            raise OverflowError


def _plain(value: Any, depth: int, budget: list[int]) -> Any:
    """Convert a value to JSON's types. The budget stops aliases that expand without end."""
    budget[0] -= 1
    if depth > MAX_DEPTH or budget[0] < 0:
        raise OverflowError
    if isinstance(value, dict):
        return {str(key): _plain(item, depth + 1, budget) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, depth + 1, budget) for item in value]
    return value if value is None or isinstance(value, bool | int | float) else str(value)


def _record_lines(node: Node, prefix: str, lines: dict[str, int]) -> None:
    if isinstance(node, MappingNode):
        for key, value in node.value:
            if key.value == "<<":
                _record_lines(value, prefix, lines)
            else:
                lines[f"{prefix}{key.value}"] = key.start_mark.line + 1
                _record_lines(value, f"{prefix}{key.value}.", lines)


def _syntax_refusal(error: Exception, text: str, file: str) -> Refused:
    mark = getattr(error, "problem_mark", None)
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    line = mark.line + 1 if mark else text.count("\n", 0, getattr(error, "position", 0)) + 1
    if "duplicate key" in problem:
        return Refused(problem.split(" with value")[0], "keep one of the two", file, line)
    if "\\t" in problem:
        return Refused("YAML allows no tab here", "use spaces", file, line)
    fix = "check the indentation here, and put quotes around text that holds `: ` or starts with a symbol"
    return Refused(f"the file is not valid YAML: {problem}", fix, file, line)
