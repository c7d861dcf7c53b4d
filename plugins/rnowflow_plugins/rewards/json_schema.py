"""`reward=json_schema`: 1 if the reply is JSON that fits a schema."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rnowflow import RewardArgs, get_response
from rnowflow.api import Message, Reward, SettingError
from rnowflow_plugins.rewards.metadata import required

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class JsonSchema(Reward):
    """Checks that the reply is a JSON document that is valid under a JSON Schema."""

    schema: dict[str, Any] | None = None
    """The schema for every row. If it is unset, each row supplies a schema in its metadata."""
    field: str = "schema"
    """The metadata key that holds a row's schema, as an object or as JSON text."""
    allow_fence: bool = True
    """Whether the JSON may be wrapped in a Markdown code block."""

    def __post_init__(self) -> None:
        if self.schema is None:
            return
        if self.field != JsonSchema.field:
            raise SettingError("field", "has no effect beside reward.schema", "remove one of them")
        try:
            _validator(self.schema)
        except ValueError as error:
            raise SettingError("schema", f"is {error}", "correct it") from None

    def score(self, args: RewardArgs, messages: list[Message]) -> float:
        schema = required(args, self.field, "schema") if self.schema is None else self.schema
        validator = _validator(json.loads(schema) if isinstance(schema, str) else schema)
        reply = get_response(messages).strip()
        if self.allow_fence and (fenced := _FENCED.fullmatch(reply)):
            reply = fenced[1]
        try:
            document = json.loads(reply, parse_constant=_finite, parse_float=_finite)
        except (ValueError, RecursionError):
            return 0.0
        return float(validator.is_valid(document))


def _validator(schema: Any) -> Validator:
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    validator_class = validators.validator_for(schema, default=Draft202012Validator)
    try:
        validator_class.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"not a JSON Schema: at {error.json_path}, {error.message}") from None
    # The default registry would download whatever a $ref names.
    return validator_class(schema, registry=Registry())


def _finite(text: str) -> float:
    """Parse a float. NaN and Infinity are not JSON, and 1e999 would be read as infinity, so they are errors."""
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def rnowflow_rewards() -> dict[str, type[Reward]]:
    return {"json_schema": JsonSchema}
