"""The formats that pydantic and msgspec leave out of a JSON Schema.

Without a format, a reader of the log cannot tell a Decimal or a datetime from any text.
"""

import sys
from functools import cache
from typing import Any

from msgspec import inspect

_FORMATS = {inspect.DateTimeType: "date-time", inspect.TimeType: "time"}


def pydantic_schema(adapter: Any) -> dict[str, Any]:
    return dict(adapter.json_schema(schema_generator=_pydantic_generator()))


@cache
def _pydantic_generator() -> type:
    base = sys.modules["pydantic.json_schema"].GenerateJsonSchema

    def decimal_schema(self: Any, core_schema: Any) -> Any:
        schema = base.decimal_schema(self, core_schema)
        options = schema.get("anyOf", ())
        return schema | {
            "anyOf": [{"format": "decimal"} | x if x["type"] == "string" else x for x in options]
        }

    return type("GenerateFormats", (base,), {"decimal_schema": decimal_schema})


def add_formats(schema: dict[str, Any], hint: Any) -> None:
    """Completes msgspec's schema of a type: the value itself, and its fields."""
    _add_formats(schema, inspect.type_info(hint))


def _add_formats(schema: dict[str, Any], info: inspect.Type) -> None:
    for member in info.types if isinstance(info, inspect.UnionType) else (info,):
        if type(member) in _FORMATS:  # JSON Schema ignores a format where a value is not text
            schema["format"] = _FORMATS[type(member)]
    if "properties" in schema:
        for field in getattr(info, "fields", ()):
            _add_formats(schema["properties"][field.encode_name], field.type)
