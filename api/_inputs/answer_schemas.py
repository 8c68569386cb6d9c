"""The schemas of answers. They are logged as JSON Schema, so that any reader can check an answer."""

import dataclasses
import functools
import sys
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, get_args

import msgspec

from foldline._inputs.schema_formats import add_formats, pydantic_schema
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.values import alternatives, describe_error, hints_of, unwrapped


def _adapter(schema: Any) -> Any:
    """A type with a part of pydantic's in it is left to pydantic; msgspec knows all others."""
    return sys.modules["pydantic"].TypeAdapter(schema) if _needs_pydantic(schema) else None


def _needs_pydantic(hint: Any) -> bool:
    inner, notes = unwrapped(hint)
    packages = {type(note).__module__.partition(".")[0] for note in notes}
    is_own = hasattr(inner, "__pydantic_core_schema__") or hasattr(inner, "__get_pydantic_core_schema__")
    return is_own or "pydantic" in packages or any(map(_needs_pydantic, get_args(inner)))


def json_schema(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, dict | Hashable):
        raise InvalidArgument(
            f"response_schema is a type or a JSON Schema, not {schema!r}; is choices= meant?"
        )
    if not isinstance(schema, dict):  # the metadata of an `Annotated` may be unhashable
        return (_schema_of_type if get_args(schema) else _schema_of_class)(schema)
    from jsonschema import SchemaError, validators

    try:
        validators.validator_for(schema).check_schema(schema)
    except SchemaError as error:
        raise InvalidArgument(f"response_schema is no JSON Schema: {error.message}") from None
    return schema


def _schema_of_type(schema: Any) -> dict[str, Any]:
    try:
        if adapter := _adapter(schema):
            return pydantic_schema(adapter)
        members, definitions = msgspec.json.schema_components(_members(schema))
    except TypeError as error:
        raise InvalidArgument(f"response_schema cannot be {schema!r}: {error}") from None
    described: dict[str, Any] = members[0] if len(members) == 1 else {"anyOf": list(members)}
    if definitions:
        described["$defs"] = definitions
    if "$ref" in described:  # a form is easier to draw from the fields themselves
        described |= definitions[described.pop("$ref").rpartition("/")[2]]
    if len(members) == 1:
        add_formats(described, schema)
    return described


_schema_of_class = functools.lru_cache(maxsize=256)(_schema_of_type)


def _members(schema: Any) -> list[Any]:
    """The type itself if msgspec takes it whole, as it does not a union of two dataclasses."""
    try:
        msgspec.inspect.type_info(schema)
    except TypeError:
        if len(alternatives(schema)) > 1:
            return list(get_args(unwrapped(schema)[0]))
    return [schema]


def converted(schema: Any, answer: Any) -> Any:
    """The answer as an instance of the schema. Raises ValueError if it is none."""
    if isinstance(schema, dict):
        return answer
    if adapter := _adapter(schema):
        return adapter.validate_python(answer)
    members = sorted(_members(schema), key=lambda member: _distance(member, answer))
    for member in members[:-1]:
        with suppress(ValueError):
            return converted(member, answer)
    return msgspec.convert(answer, members[-1], from_attributes=dataclasses.is_dataclass(answer))


def refusal(error: Exception) -> str:
    """Why `converted` failed, for the person who answered: by field, without JSON paths or links."""
    if type(error).__module__.startswith("pydantic_core") and hasattr(error, "errors"):
        problems = [(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()]
    elif isinstance(error, msgspec.ValidationError):
        message, _, path = str(error).partition(" - at `$")
        problems = [(path.strip(".`"), message)]
    else:
        problems = [("", describe_error(error))]
    texts = (f"{field}: " * bool(field) + text.removeprefix("Value error, ") for field, text in problems)
    return "; ".join(texts)[:2000]


def _distance(member: Any, answer: Any) -> int:
    """Of a union's members, the answer's own class is tried first, and then those that drop least of it."""
    kind = unwrapped(member)[0]
    if type(answer) is kind:
        return -1
    return len(answer.keys() - hints_of(kind)) if isinstance(answer, dict) and isinstance(kind, type) else 0
