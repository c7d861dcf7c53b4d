"""Fits the arguments that a model wrote to a tool's schema, converting them where that is unambiguous."""

import json
from contextlib import suppress
from typing import Any

from rnowflow.errors import closest
from rnowflow.utils.textfiles import UNDECODABLE

_MAX_DEPTH = 64
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}


class BadArguments(Exception):
    """Its text is for the model."""


def parse_arguments(written: Any) -> dict[str, Any]:
    try:
        value = written
        for _ in range(2):  # models often encode the object twice
            value = _loads(value.strip() or "{}") if isinstance(value, str) else value
    except ValueError as error:
        raise BadArguments(f"the arguments are not valid JSON: {error}") from None
    if not isinstance(value, dict | None):
        raise BadArguments("the arguments must be a JSON object")
    return value or {}


def coerce(value: Any, schema: Any, name: str = "") -> Any:
    """It knows the keywords that type hints give, and lets pass whatever else an MCP server's schema says."""
    if not isinstance(schema, dict):
        return value
    if isinstance(kinds := schema.get("type"), list):
        return _one_of(value, [schema | {"type": kind} for kind in kinds], name)
    if isinstance(options := schema.get("anyOf"), list):
        return _one_of(value, options, name)
    if isinstance(kinds, str) and kinds in _TYPES:
        value = _as_type(value, kinds, name)
    if isinstance(choices := schema.get("enum"), list):
        return _among(value, choices, name)
    if isinstance(value, list):
        return _items(value, schema, name)
    if isinstance(value, dict) and kinds == "object":
        return _fields(value, schema, name)
    return value


def _items(given: list[Any], schema: dict[str, Any], name: str) -> list[Any]:
    if isinstance(count := schema.get("minItems"), int) and count == schema.get("maxItems") != len(given):
        raise BadArguments(f"{name} must have {count} items, not {len(given)}")
    leading = schema["prefixItems"] if isinstance(schema.get("prefixItems"), list) else []
    return [
        coerce(item, leading[index] if index < len(leading) else schema.get("items"), f"{name}[{index}]")
        for index, item in enumerate(given)
    ]


def _fields(given: dict[str, Any], schema: dict[str, Any], name: str) -> dict[str, Any]:
    known, required = schema.get("properties") or {}, schema.get("required") or ()
    others = schema.get("additionalProperties", True)
    fitted = {}
    for key, value in given.items():
        if key not in known and others is False:
            near = closest(key, known)
            advice = f"did you mean {near}?" if near else f"it takes {', '.join(known) or 'none'}"
            raise BadArguments(f"there is no argument {key}; {advice}")
        try:
            fitted[key] = coerce(value, known.get(key, others), f"{name}.{key}".lstrip("."))
        except BadArguments:
            if value is not None or key in required or key not in known:  # null for an optional one omits it
                raise
    if missing := [key for key in required if key not in given]:
        raise BadArguments(f"the argument {missing[0]} is missing")
    return fitted


def _as_type(value: Any, kind: str, name: str) -> Any:
    converted = value
    if isinstance(value, str) and kind != "string":
        with suppress(ValueError):
            converted = _loads(value.lower() if kind in ("boolean", "null") else value)
    if kind == "string" and type(converted) in (int, float):
        return json.dumps(converted)
    if kind == "integer" and type(converted) is float and converted.is_integer():
        return int(converted)
    if type(converted) not in _TYPES[kind]:
        raise BadArguments(f"{name} must be of type {kind}, not {json.dumps(value)[:80]}")
    if kind == "number" and abs(converted) < 2**53:
        return float(converted)
    return converted


def _one_of(value: Any, options: list[Any], name: str) -> Any:
    """An option that takes the value as it is wins over one that would convert it."""
    fitting, faults = [], []
    for option in options:
        try:
            fitting.append(coerce(value, option, name))
        except BadArguments as fault:
            faults.append(fault)
    if faults and not fitting:
        raise faults[0]
    unchanged = (one for one in fitting if json.dumps(one) == json.dumps(value))
    equal = (one for one in fitting if one == value)
    return next(unchanged, next(equal, fitting[0] if fitting else value))


def _among(value: Any, choices: list[Any], name: str) -> Any:
    exact = [choice for choice in choices if type(choice) is type(value) and choice == value]
    alike = [choice for choice in choices if choice == value or str(choice).casefold() == str(value).casefold()]
    if not exact and len(alike) != 1:
        raise BadArguments(f"{name} must be one of {json.dumps(choices)[:400]}, not {json.dumps(value)[:80]}")
    return (exact or alike)[0]


def _loads(text: str) -> Any:
    """Strict JSON, except that strings may hold line breaks, as code often does."""
    try:
        value = json.loads(text, strict=False)
        if UNDECODABLE.search(json.dumps(value, allow_nan=False, ensure_ascii=False)):
            raise ValueError("half of a surrogate pair")
        if _depth(value) > _MAX_DEPTH:
            raise RecursionError
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value


def _depth(value: Any) -> int:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, children), default=0)
