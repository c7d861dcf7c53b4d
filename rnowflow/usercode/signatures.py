"""Builds a tool's JSON schema from its type hints, and converts its arguments to those types, in the worker."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import inspect
import pathlib
import types
import typing
import uuid
from collections import abc
from typing import Any

from rnowflow.sdk import ToolArgs

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))
_LISTS = (list, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection)
_SETS = (set, frozenset, abc.Set, abc.MutableSet)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_FROM_TEXT: dict[Any, tuple[str | None, abc.Callable[[str], Any]]] = {
    pathlib.Path: (None, pathlib.Path),
    bytes: (None, str.encode),
    decimal.Decimal: ("decimal", decimal.Decimal),
    uuid.UUID: ("uuid", uuid.UUID),
    datetime.date: ("date", datetime.date.fromisoformat),
    datetime.time: ("time", datetime.time.fromisoformat),
    datetime.datetime: ("date-time", datetime.datetime.fromisoformat),
}
"""The types that a model writes as text, each with its JSON Schema format and its parser."""


def describe_tool(function: abc.Callable[..., Any]) -> dict[str, Any]:
    """Return a tool's `description`, the schema of its `parameters`, and its `hidden` ToolArgs parameter."""
    hints = parameter_hints(function)
    schema: dict[str, Any] = {"type": "object", "properties": {}, "required": []}
    hidden = None
    for name, parameter in inspect.signature(function).parameters.items():
        hint = hints.get(name, Any)
        if parameter.kind is parameter.VAR_KEYWORD:
            schema["additionalProperties"] = True
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
            raise TypeError(f"a model passes arguments by name, which its parameter {name} doesn't allow")
        elif ToolArgs in (hint, *typing.get_args(hint)) or (name == "args" and name not in hints):
            hidden = name
        else:
            schema["properties"][name] = _schema(hint, name)
            if parameter.default is parameter.empty:
                schema["required"].append(name)
            elif type(parameter.default) in (str, int, float, bool):
                schema["properties"][name]["default"] = parameter.default
    return {"description": inspect.getdoc(function) or "", "parameters": schema, "hidden": hidden}


def typed_arguments(function: abc.Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Convert JSON arguments that fit the tool's schema to the types that it declares."""
    hints = parameter_hints(function)
    return {name: _convert(value, hints.get(name, Any)) for name, value in arguments.items()}


def parameter_hints(function: abc.Callable[..., Any]) -> dict[str, Any]:
    """Resolve the parameters' type hints. The return type is skipped, since only type checkers may import it."""
    written = {name: hint for name, hint in getattr(function, "__annotations__", {}).items() if name != "return"}
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    holder = types.ModuleType("hints")
    holder.__annotations__ = written
    return typing.get_type_hints(holder, scope, include_extras=True)


def _schema(hint: Any, parameter: str, inside: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Return the JSON schema of a type. `inside` holds the enclosing types, which stops a recursive one."""
    hint = getattr(hint, "__supertype__", hint)
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)

    def schema_of(part: Any) -> dict[str, Any]:
        return _schema(part, parameter, (*inside, hint))

    if hint in (Any, object):
        return {}
    if origin is typing.Annotated:
        notes = " ".join(note for note in inner[1:] if isinstance(note, str))
        return schema_of(inner[0]) | ({"description": notes} if notes else {})
    if origin in _JSON_TYPES:
        return {"type": _JSON_TYPES[origin]}
    if origin in _FROM_TEXT:
        return {"type": "string"} | ({"format": _FROM_TEXT[origin][0]} if _FROM_TEXT[origin][0] else {})
    if origin in _UNIONS:
        return {"anyOf": [schema_of(option) for option in inner]}
    members: list[Any] = list(hint) if isinstance(hint, enum.EnumMeta) else []
    values = [member.value for member in members] or list(inner)
    if (origin is typing.Literal or members) and set(map(type, values)) <= _JSON_TYPES.keys():
        kinds = {_JSON_TYPES[type(value)] for value in values}
        return ({"type": kinds.pop()} if len(kinds) == 1 else {}) | {"enum": values}
    if origin is tuple and inner and inner[-1] is not ...:
        items = [schema_of(item) for item in inner]
        shape = {"items": items[0]} if items.count(items[0]) == len(items) else {"prefixItems": items, "items": {}}
        return {"type": "array", **shape, "minItems": len(items), "maxItems": len(items)}
    if origin in (tuple, *_LISTS, *_SETS):
        return {"type": "array", "items": schema_of(inner[0]) if inner else {}}
    if origin in _MAPPINGS:
        value_schema = schema_of(inner[1]) if inner else {}
        return {"type": "object"} | ({"additionalProperties": value_schema} if value_schema else {})
    if (record := _record_fields(hint)) is None:
        name = getattr(hint, "__name__", hint)
        raise TypeError(f"its parameter {parameter} has the type {name}, which a model can't write as JSON")
    if hint in inside:
        return {"type": "object"}
    properties = {name: schema_of(field) for name, field in record[0].items()}
    return {"type": "object", "properties": properties, "required": record[1], "additionalProperties": False}


def _record_fields(hint: Any) -> tuple[dict[str, Any], list[str]] | None:
    """Return the field types and required names of a TypedDict, NamedTuple, dataclass or pydantic model."""
    if hasattr(hint, "__required_keys__"):
        fields = typing.get_type_hints(hint)
        return fields, [name for name in fields if name in hint.__required_keys__]
    if not (dataclasses.is_dataclass(hint) or hasattr(hint, "_fields") or hasattr(hint, "model_fields")):
        return None
    parameters = [field for field in inspect.signature(hint).parameters.values() if field.kind < field.VAR_KEYWORD]
    hints = {} if hasattr(hint, "model_fields") else typing.get_type_hints(hint, include_extras=True)
    written = {field.name: Any if field.annotation is field.empty else field.annotation for field in parameters}
    required = [field.name for field in parameters if field.default is field.empty]
    return {name: hints.get(name, field) for name, field in written.items()}, required


def _convert(value: Any, hint: Any) -> Any:
    hint = getattr(hint, "__supertype__", hint)
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is typing.Annotated:
        return _convert(value, inner[0])
    if origin in _UNIONS:
        return _convert(value, _union_member_for(value, inner))
    if isinstance(hint, enum.EnumMeta):
        return hint(value)
    if isinstance(value, str) and origin in _FROM_TEXT:
        return _FROM_TEXT[origin][1](value)
    if isinstance(value, list) and origin in (tuple, *_LISTS, *_SETS):
        fixed = origin is tuple and len(inner) == len(value) and ... not in inner
        items = map(_convert, value, inner if fixed else [inner[0] if inner else Any] * len(value))
        return origin(items) if origin in (tuple, frozenset) else set(items) if origin in _SETS else list(items)
    if isinstance(value, dict) and origin in _MAPPINGS and inner:
        return {key: _convert(item, inner[1]) for key, item in value.items()}
    if isinstance(value, dict) and (record := _record_fields(hint)):
        return hint(**{name: _convert(item, record[0].get(name, Any)) for name, item in value.items()})
    return value


def _union_member_for(value: Any, options: tuple[Any, ...]) -> Any:
    """Return the member of a union that a JSON value belongs to, or Any if the value needs no conversion."""
    kind = {list: "array", dict: "object", **_JSON_TYPES}[type(value)]
    for option in () if type(value) in options else options:
        schema = _schema(option, "")
        if value in schema["enum"] if "enum" in schema else schema.get("type") == kind:
            return option
    return Any
