"""The annotations of a schema's keys, resolved far enough that no reducer can hide in them."""

import ast
import inspect
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any, ClassVar, get_origin

from foldline.kernel.errors import InvalidGraph
from foldline.kernel.values import Unknown, hints_of, unwrapped


def keys_of(kind: type) -> dict[str, Any]:
    """An undefined name inside a type, as in `list[Order]`, does no harm and stays unknown."""
    known: dict[str, Any] = {}
    while True:
        hints = {k: h for k, h in hints_of(kind, known).items() if ClassVar not in (h, get_origin(h))}
        vital = {
            part.__name__: key
            for key, (inner, notes) in zip(hints, map(unwrapped, hints.values()), strict=True)
            for part in notes or [inner]
            if isinstance(part, Unknown) and part.__name__ not in known
        }
        if not vital:
            return hints
        for name, key in vital.items():
            known[name] = _imported_for_typing(kind, key, name)


def _imported_for_typing(kind: type, key: str, name: str) -> Any:
    """Does the import that the schema's module leaves to type checkers: it may bring a reducer."""
    for module in dict.fromkeys(sys.modules.get(owner.__module__) for owner in kind.__mro__):
        with suppress(OSError, TypeError, SyntaxError):
            for node in ast.walk(ast.parse(inspect.getsource(module))):  # type: ignore[arg-type]
                for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                    if (alias.asname or alias.name.partition(".")[0]) == name:
                        return _imported(node, alias, getattr(module, "__package__", None), name)
    raise InvalidGraph(
        f"the annotations of {kind.__name__} cannot be read: name {name!r} is not defined (key {key!r}). "
        "Annotations in quotes, or under `from __future__ import annotations`, can name only what their "
        "module defines or imports"
    )


def _imported(node: ast.AST, alias: ast.alias, package: str | None, name: str) -> Any:
    try:
        if not isinstance(node, ast.ImportFrom):
            module = import_module(alias.name)
            return module if alias.asname else sys.modules[name]
        module = import_module("." * node.level + (node.module or ""), package)
        if hasattr(module, alias.name):
            return getattr(module, alias.name)
        return import_module(f"{module.__name__}.{alias.name}")
    except ImportError:  # it exists only for type checkers, so it has no code to run
        return Unknown(name, (), {})
