"""One definition per operation, from which come its route, its checks and its OpenAPI description."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

import msgspec
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from foldline import __version__
from foldline.web.problems import Problem

F = TypeVar("F", bound=Callable[..., Any])

ID_IN_QUERY = "-"
"""Stands in a path for an id given in the query, since browsers and proxies rewrite `..` and `%2F`."""


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    function: Callable[..., Any]
    parameters: type[msgspec.Struct]
    query: type[msgspec.Struct] | None  # gathers some of the parameters
    body: type[msgspec.Struct] | None
    result: Any
    status: int
    media_type: str

    def arguments(self, path: Mapping[str, str], query: QueryParams, body: bytes) -> dict[str, Any]:
        for name, times in Counter(name for name, _ in query.multi_items()).most_common(1):
            if times > 1:
                raise HTTPException(
                    422, f"the parameter {name:.80} takes one value, and is given {times} times"
                )
        for name, value in path.items():
            if name in query and value != ID_IN_QUERY:
                raise HTTPException(400, f"{name} is given in both the path and the query")
        try:
            given = msgspec.convert({**path, **query}, self.parameters, strict=False)
        except msgspec.ValidationError as error:
            raise HTTPException(422, f"the parameters do not fit: {error}") from None
        arguments = msgspec.structs.asdict(given)
        if self.query is not None:
            arguments["query"] = self.query(*map(arguments.pop, self.query.__struct_fields__))
        if self.body is not None:
            try:
                arguments["body"] = msgspec.json.decode(body.decode("utf-8-sig") or "{}", type=self.body)
            except msgspec.ValidationError as error:
                raise HTTPException(422, f"the body does not fit: {error}") from None
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise HTTPException(400, f"the body is not JSON in UTF-8: {error}") from None
        return arguments


OPERATIONS: list[Operation] = []


def operation(
    method: str, path: str, *, status: int = 200, media_type: str = "application/json"
) -> Callable[[F], F]:
    """The function takes the call, then parameters of the path and the query, and perhaps a `body`.

    Parameters that several operations share are the fields of a Struct, which it takes as `query`.
    """

    def define(function: F) -> F:
        hints = get_type_hints(function, include_extras=True)
        _, *rest = inspect.signature(function).parameters.values()
        fields: list[tuple[str, Any, Any]] = []
        for p in rest:
            if p.name == "query":
                fields += [(f.name, f.type, f.default) for f in msgspec.structs.fields(hints["query"])]
            elif p.name != "body":
                fields.append(
                    (p.name, hints[p.name], msgspec.NODEFAULT if p.default is p.empty else p.default)
                )
        parameters = msgspec.defstruct(function.__name__, fields, kw_only=True, forbid_unknown_fields=True)
        query, body = hints.get("query"), hints.get("body")
        result = hints["return"] if media_type == "application/json" else str
        OPERATIONS.append(
            Operation(method, path, function, parameters, query, body, result, status, media_type)
        )
        return function

    return define


def describe(prefix: str) -> dict[str, Any]:
    types = [Problem, *(kind for op in OPERATIONS for kind in (op.result, op.body) if kind is not None)]
    found, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, found, strict=True))

    def content(kind: Any, media_type: str = "application/json") -> dict[str, Any]:
        return {"content": {media_type: {"schema": schemas[kind]}}}

    paths: dict[str, dict[str, Any]] = {}
    for op in OPERATIONS:
        summary, _, more = (inspect.getdoc(op.function) or "").partition("\n\n")
        paths.setdefault(op.path, {})[op.method.lower()] = {
            "operationId": op.function.__name__,
            "summary": summary,
            "description": more,
            "parameters": _parameters(op),
            "responses": {
                str(op.status): {"description": "Success", **content(op.result, op.media_type)},
                "default": {"description": "Why it was refused", **content(Problem)},
            },
        } | ({"requestBody": content(op.body)} if op.body else {})
    return {
        "openapi": "3.1.0",
        "info": {"title": "Foldline", "version": __version__},
        "servers": [{"url": prefix}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _parameters(op: Operation) -> list[dict[str, Any]]:
    in_path = re.findall(r"{(\w+)}", op.path)
    return [
        {
            "name": field.name,
            "in": "path" if field.name in in_path else "query",
            "required": field.required,
            "schema": msgspec.json.schema(field.type)
            | ({} if field.required or field.default is None else {"default": field.default}),
        }
        for field in msgspec.structs.fields(op.parameters)
    ]
