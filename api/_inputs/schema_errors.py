"""Checks a value against a logged JSON Schema, without the application's classes."""

import re
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any
from uuid import UUID

import msgspec

from foldline.kernel.values import Stored, Unloaded, thaw

if TYPE_CHECKING:
    from jsonschema import FormatChecker, ValidationError

_MOST_ERRORS = 30

_FORMATS: dict[str, tuple[type, str]] = {
    "date": (date, "a date, written as 2027-01-15"),
    "date-time": (datetime, "a date and time, written as 2027-01-15T09:30:00+01:00"),
    "time": (time, "a time, written as 09:30:00"),
    "duration": (timedelta, "a duration, written as P2DT90M"),
    "decimal": (Decimal, "a number, written as 1200 or 12.50"),
    "uuid": (UUID, "a UUID"),
}
_TYPES = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "an object with fields",
    "null": "null",
}
_LIMITS = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be more than {}",
    "exclusiveMaximum": "must be less than {}",
    "multipleOf": "must be a multiple of {}",
    "minLength": "must have at least {} characters",
    "maxLength": "must have at most {} characters",
    "minItems": "must have at least {} items",
    "maxItems": "must have at most {} items",
    "pattern": "must match the pattern {}",
    "enum": "must be one of {}",
    "const": "must be {!r}",
}


class FieldError(msgspec.Struct, frozen=True):
    path: list[str | int]  # empty for the value as a whole
    message: str  # it continues a sentence that begins with the field's name


def schema_error(schema: Stored, value: Stored) -> str | None:
    """All that is wrong with the value, as one line."""
    errors = field_errors(schema, value)
    return "; ".join(f"{'.'.join(map(str, e.path)) or 'it'} {e.message}" for e in errors) or None


def field_errors(schema: Stored, value: Stored) -> list[FieldError]:
    from jsonschema import validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    rules = thaw(schema)
    # An empty registry: a $ref in a schema must never be fetched.
    validator = validators.validator_for(rules)(rules, registry=Registry(), format_checker=_format_checker())
    try:
        data = msgspec.json.decode(msgspec.json.encode(thaw(value), enc_hook=_as_json))
        errors = list(islice(validator.iter_errors(data), _MOST_ERRORS))
    except (TypeError, UnicodeError, Unresolvable, re.error) as problem:
        return [FieldError([], f"cannot be checked: {problem}")]
    first_per_field: dict[tuple[str | int, ...], FieldError] = {}
    for error in errors:
        for found in _explain(error):
            first_per_field.setdefault(tuple(found.path), found)
    return list(first_per_field.values())


def _as_json(value: Any) -> Any:
    if isinstance(value, Unloaded):
        return value.fields
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"JSON has no form for {type(value).__name__}")


@cache
def _format_checker() -> "FormatChecker":
    from jsonschema import FormatChecker

    checker = FormatChecker(formats=())
    for name, (cls, _) in _FORMATS.items():
        checker.checks(name, raises=ValueError)(partial(_parses_as, cls))
    return checker


def _parses_as(cls: type, value: object) -> bool:
    if isinstance(value, str):
        msgspec.convert(value, cls)
    return True


def _explain(error: "ValidationError") -> Iterator[FieldError]:
    path = list(error.absolute_path)
    rule: Any = error.validator
    expected: Any = error.validator_value
    given: Any = error.instance
    if rule == "required":
        yield from (FieldError([*path, name], "is missing") for name in expected if name not in given)
    elif rule == "type":
        yield FieldError(path, f"must be {_either(expected)}")
    elif rule == "format":
        yield FieldError(path, f"must be {_FORMATS[expected][1]}")
    elif rule in _LIMITS:
        yield FieldError(path, _LIMITS[rule].format(expected)[:300])
    elif error.context:
        yield from _explain_union(error)
    else:
        yield FieldError(path, f"does not fit: {error.message[:300]}")


def _explain_union(error: "ValidationError") -> Iterator[FieldError]:
    """Reports on the alternative of the value's own type that it comes closest to."""
    wrong_type = {
        inner.schema_path[0]: inner.validator_value
        for inner in error.context
        if inner.validator == "type" and not inner.path
    }
    alternatives: dict[object, list[ValidationError]] = {}
    for inner in error.context:
        if inner.schema_path[0] not in wrong_type:
            alternatives.setdefault(inner.schema_path[0], []).append(inner)
    closest = min(alternatives.values(), key=len, default=None)
    if closest is None:
        yield FieldError(list(error.absolute_path), f"must be {_either(*wrong_type.values())}")
    else:
        for inner in closest:
            yield from _explain(inner)


def _either(*types: Any) -> str:
    names = (name for each in types for name in ([each] if isinstance(each, str) else each))
    return " or ".join(dict.fromkeys(_TYPES[name] for name in names))
