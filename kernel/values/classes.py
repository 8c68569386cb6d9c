"""Which class a stored name stands for. Only data classes that are already loaded can be found."""

import sys
import threading
from collections.abc import Iterable
from operator import itemgetter
from types import ModuleType
from typing import Any

from msgspec import Struct

from foldline.kernel.errors import InvalidArgument
from foldline.kernel.values.form import TYPE, bare_name
from foldline.kernel.values.layouts import Layout, Model, Parts, Unfit, layout_for
from foldline.kernel.values.unloaded import Unloaded


class _Binding(Struct, frozen=True):
    """A name's class, which holds until its module binds the name anew, as a notebook's cell does."""

    layout: Layout
    namespace: dict[str, Any]
    variable: str
    bound: object


_MAX_NAMESAKES = 64

_lock = threading.Lock()
_bindings: dict[str, _Binding] = {}
_layouts: dict[type, Layout] = {}  # of the classes in `_bindings`, so that replaced ones can be freed
_namesakes: dict[str, dict[frozenset[str], Layout]] = {}  # classes made at run time may share a name
_registered: dict[str, dict[str, Layout]] = {}  # by bare name, then by full name


def register(types: Iterable[type]) -> None:
    """Let stored values open as these classes, also if they were written from another module."""
    for cls in types:
        layout = layout_of(cls) if isinstance(cls, type) else None
        if layout is None:
            raise InvalidArgument(
                f"types takes enums, dataclasses, named tuples, Structs and pydantic models, not {cls!r}"
            )
        _registered.setdefault(bare_name(layout.name), {})[layout.name] = layout


def layout_of(cls: type) -> Layout | None:
    """The layout of a data class, which its name stands for from now on."""
    layout = _layouts.get(cls)
    if layout is None and (layout := layout_for(cls)) is not None:
        _bind(layout)
    return layout


def _bind(layout: Layout) -> None:
    module, _, path = layout.name.partition(":")
    namespace, variable = _namespace(sys.modules.get(module)), path.partition(".")[0]
    with _lock:
        if replaced := _bindings.get(layout.name):
            _layouts.pop(replaced.layout.cls, None)
        _bindings[layout.name] = _Binding(layout, namespace, variable, namespace.get(variable))
        _layouts[layout.cls] = layout
        if replaced and replaced.bound is namespace.get(variable):
            namesakes = _namesakes.setdefault(layout.name, {})
            namesakes[replaced.layout.field_set] = replaced.layout
            if len(namesakes) > _MAX_NAMESAKES:
                del namesakes[next(iter(namesakes))]
        else:
            _namesakes.pop(layout.name, None)


def _namespace(owner: object) -> Any:
    """The names in a module or class, read so that no `__getattr__` and no lazy loader runs."""
    if issubclass(type(owner), ModuleType):
        return ModuleType.__getattribute__(owner, "__dict__")
    return type.__getattribute__(owner, "__dict__") if issubclass(type(owner), type) else {}


def _loaded(name: str) -> type | None:
    module, _, path = name.partition(":")
    origin, generic, _ = path.partition("[")
    found: Any = sys.modules.get(module)
    for variable in origin.split("."):
        found = _namespace(found).get(variable)
    if not issubclass(type(found), type):
        return None
    if generic:  # pydantic makes `Box[int]` a subclass of `Box`
        return next((cls for cls in type.__subclasses__(found) if cls.__qualname__ == path), None)
    return found  # type: ignore[no-any-return]


def find_layout(name: str) -> Layout | None:
    binding = _bindings.get(name)
    if binding is not None and binding.namespace.get(binding.variable) is binding.bound:
        return binding.layout
    cls = _loaded(name)
    if cls is not None and (layout := _layouts.get(cls) or layout_for(cls)):
        _bind(layout)
        return layout
    if binding is not None:
        return binding.layout
    moved = list(_registered.get(bare_name(name), {}).values())
    return moved[0] if len(moved) == 1 else None


def build_instances(each: list[Parts]) -> list[Any]:
    """A chat holds thousands of models of a few classes, which are looked up and checked once."""
    names = [*map(itemgetter(TYPE), each)]
    models: dict[str, Model] = {}
    for name, keys in set(zip(names, map(tuple, each), strict=True)):
        layout = find_layout(name)
        if not (isinstance(layout, Model) and layout.usual and keys == (TYPE, *layout.usual)):
            return [*map(build_instance, each)]
        models[name] = layout
    return Model.build_usual([*map(models.__getitem__, names)], each)


def build_instance(parts: Parts) -> Any:
    name = parts.pop(TYPE)
    layout = find_layout(name)
    try:
        if layout is not None and (value := layout.build_unchanged(parts)) is not None:
            return value
    except Unfit:
        layout = None
    rest = {key: parts.pop(key) for key in list(parts) if key.startswith("$")}
    if layout is not None:
        if parts.keys() != layout.field_set:
            layout = _namesakes.get(name, {}).get(frozenset(parts), layout)
        try:
            return layout.build(layout.adapt(parts), rest)
        except Unfit:
            pass
    return Unloaded(name, parts, rest)
