"""The schemas of answers. They are logged as JSON Schema, so that any reader can check an answer."""

import dataclasses
import functools
import sys
from collections.abc import Hashable
from typing import Any

import msgspec

from foldline.kernel.errors import InvalidArgument
from foldline.kernel.values import Stored, Unloaded, thaw


def _adapter(schema: Any) -> Any:
    """Pydantic's classes are left to pydantic; msgspec knows all others."""
    if hasattr(schema, "__pydantic_core_schema__"):
        return sys.modules["pydantic"].TypeAdapter(schema)
    return None


def json_schema(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, dict | Hashable):
        raise InvalidArgument(
            f"response_schema is a type or a JSON Schema, not {schema!r}; is choices= meant?"
        )
    if not isinstance(schema, dict):
        return _schema_of_type(schema)
    from jsonschema import SchemaError, validators

    try:
        validators.validator_for(schema).check_schema(schema)
    except SchemaError as error:
        raise InvalidArgument(f"response_schema is no JSON Schema: {error.message}") from None
    return schema


@functools.lru_cache(maxsize=256)
def _schema_of_type(schema: Any) -> dict[str, Any]:
    if adapter := _adapter(schema):
        return dict(adapter.json_schema())
    try:
        described = msgspec.json.schema(schema)
    except TypeError as error:
        raise InvalidArgument(f"response_schema cannot be {schema!r}: {error}") from None
    if "$ref" in described:  # a form is easier to draw from the fields themselves
        described |= described["$defs"][described.pop("$ref").rpartition("/")[2]]
    return described


def converted(schema: Any, answer: Any) -> Any:
    """The answer as an instance of the schema. Raises ValueError if it is none."""
    if isinstance(schema, dict):
        return answer
    if adapter := _adapter(schema):
        return adapter.validate_python(answer)
    return msgspec.convert(answer, schema, from_attributes=dataclasses.is_dataclass(answer))


def _as_json(value: Any) -> Any:
    if isinstance(value, Unloaded):
        return value.fields
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"JSON has no form for {type(value).__name__}")


def schema_error(schema: Stored, answer: Stored) -> str | None:
    from jsonschema import exceptions, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    rules = thaw(schema)
    try:
        value = msgspec.json.decode(msgspec.json.encode(thaw(answer), enc_hook=_as_json))
        # An empty registry: a $ref in a schema must never be fetched.
        error = exceptions.best_match(
            validators.validator_for(rules)(rules, registry=Registry()).iter_errors(value)
        )
    except (TypeError, UnicodeError, Unresolvable) as problem:
        return str(problem)
    return error and f"{error.message[:300]} (at {error.json_path})"
