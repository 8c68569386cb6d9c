"""Looking a stored name up among the modules that are loaded. Only Foldline's own are imported."""

import ast
import builtins
import functools
import operator
import sys
import typing
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def namespace_of(owner: object) -> Any:
    """The names in a module or class, read so that no `__getattr__` and no lazy loader runs."""
    if issubclass(type(owner), ModuleType):
        return ModuleType.__getattribute__(owner, "__dict__")
    return type.__getattribute__(owner, "__dict__") if issubclass(type(owner), type) else {}


def loaded_class(name: str) -> type | None:
    """The class that `module:Outer.Inner` names; for `module:Page[Hit]`, the class `Page`."""
    module, _, path = name.partition(":")
    if module.startswith("foldline."):  # the package loads its modules on first use
        with suppress(ImportError):
            import_module(module)
    found: Any = sys.modules.get(module)
    for variable in path.partition("[")[0].split("."):
        found = namespace_of(found).get(variable)
    return found if issubclass(type(found), type) else None


def classes_named(name: str, package: str = "") -> set[type]:
    """All classes of this name that the loaded modules of a package define."""
    modules = [module for key, module in sys.modules.copy().items() if key.startswith(package)]
    found = (namespace_of(module).get(name) for module in modules)
    return {c for c in found if issubclass(type(c), type) and str(c.__module__).startswith(package)}


@functools.lru_cache(maxsize=256)
def is_installed(module: str) -> bool:
    """Whether it could be imported. `find_spec` alone would import its parents."""
    top, *rest = module.split(".")
    try:
        spec = find_spec(top)
    except (ImportError, ValueError):
        return False
    for part in rest:
        paths = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(paths)) if paths else None
    return spec is not None


def parametrized(origin: Any, name: str) -> type:
    """The subclass that pydantic makes for `Page[Hit]`, or else `Page`, whose instances are equal to its."""
    arguments = name.partition("[")[2]
    if not arguments or not hasattr(origin, "__pydantic_generic_metadata__"):
        return typing.cast(type, origin)
    for cls in reversed(type.__subclasses__(origin)):
        if cls.__name__ == f"{origin.__name__}[{arguments}":
            return typing.cast(type, cls)
    try:
        tree = ast.parse(arguments[:-1], mode="eval").body
        return typing.cast(type, origin[_evaluated(tree, sys.modules.get(origin.__module__))])
    except Exception:
        return typing.cast(type, origin)


def _evaluated(node: ast.expr, home: object) -> Any:
    """A type expression. It may name classes and `typing`'s forms, and calls nothing."""
    match node:
        case ast.Constant(value=None | builtins.Ellipsis as value):
            return value
        case ast.Tuple(elts=items):
            return tuple(_evaluated(item, home) for item in items)
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            return operator.or_(_evaluated(left, home), _evaluated(right, home))
        case ast.Subscript(value=ast.Name(id="Literal"), slice=values):
            return typing.Literal[ast.literal_eval(values)]
        case ast.Subscript(value=generic, slice=arguments):
            return _evaluated(generic, home)[_evaluated(arguments, home)]
        case ast.Name(id="NoneType"):
            return None
        case ast.Name(id="Any" | "Optional" | "Union" as name):
            return getattr(typing, name)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            near = (namespace_of(module).get(name) for module in (home, builtins))
            (found,) = [cls for cls in near if isinstance(cls, type)][:1] or classes_named(name)
            return found
    raise ValueError("not a type")
