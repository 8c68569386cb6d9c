"""Which class a stored name stands for. Only storable classes that are already loaded can be found."""

import sys
import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from itertools import repeat
from operator import attrgetter, itemgetter
from typing import Any, Final, TypeVar

from msgspec import Struct

from foldline.kernel.errors import InvalidArgument, UnavailableValue
from foldline.kernel.values.form import ATOMS, TYPE, bare_name
from foldline.kernel.values.layouts import (
    CONVERTED,
    FIELDS_SET,
    Converted,
    Layout,
    Model,
    Parts,
    Unfit,
    layout_for,
    split_parts,
)
from foldline.kernel.values.names import classes_named, is_installed, loaded_class, namespace_of, parametrized
from foldline.kernel.values.standard import BY_TYPE
from foldline.kernel.values.unloaded import Unloaded

T = TypeVar("T")

TOLERANT: Final = ContextVar("tolerant", default=False)
"""Whether an instance that cannot be built opens as `Unloaded`, or raises."""

LAYOUT_MAKERS: Final[list[Callable[[type], Layout | None]]] = [layout_for]
"""`failures` adds the one for exceptions, which itself freezes and thaws values."""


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
_declared: dict[str, dict[str, type]] = {}  # the same, for the classes that graphs' schemas name
_converted: dict[type, Layout] = {}  # by `register_type`
_converted_names: dict[str, Layout] = {}


def register(types: Iterable[type]) -> None:
    """Let stored values open as these classes, also if they were written from another module."""
    for cls in types:
        layout = layout_of(cls) if isinstance(cls, type) else None
        if layout is None:
            raise InvalidArgument(
                f"types takes enums, dataclasses, named tuples, Structs and pydantic models, not {cls!r}"
            )
        _registered.setdefault(bare_name(layout.name), {})[layout.name] = layout


def register_type(
    cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T], *, name: str | None = None
) -> None:
    """Makes instances of exactly this class storable, as the storable value that `encode` returns.

    `decode` gets that value back, and returns an equal instance. Call this in every process that runs
    the graph. The log holds `name`, which is by default the class's module and name.
    """
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise InvalidArgument("register_type takes a class, and its functions encode and decode")
    if cls in ATOMS or cls in BY_TYPE or cls is list:
        raise InvalidArgument(f"{cls.__name__} is storable already, and its stored form is fixed")
    if name is not None and not (isinstance(name, str) and name and name.isprintable()):
        raise InvalidArgument(f"the name of a registered type is text on one line, not {name!r:.80}")
    layout = Converted(cls, encode, decode)
    own_name, layout.name = layout.name, name or layout.name
    with _lock:
        holder = _converted_names.get(layout.name, layout).cls
        if (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__):
            raise InvalidArgument(f"the name {layout.name!r} is in use, for {holder.__qualname__}")
        _converted[cls] = _converted_names[layout.name] = _converted_names[own_name] = layout


def declare(cls: type) -> bool:
    """Notes a class that a schema names, in case it has moved. Gives whether it is a data class."""
    layout = layout_of(cls) if "<locals>" in cls.__qualname__ else _layouts.get(cls) or layout_for(cls)
    if layout is not None:
        origin = getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls
        _declared.setdefault(bare_name(layout.name), {})[layout.name.partition("[")[0]] = origin
    return layout is not None


def layout_of(cls: type) -> Layout | None:
    """The layout of a storable class, which its name stands for from now on."""
    layout = _converted.get(cls) or _layouts.get(cls)
    if layout is None and (layout := _new_layout(cls)) is not None:
        _bind(layout)
    return layout


def _new_layout(cls: type) -> Layout | None:
    return next(filter(None, (make(cls) for make in LAYOUT_MAKERS)), None)


def _bind(layout: Layout) -> None:
    module, _, path = layout.name.partition(":")
    namespace, variable = namespace_of(sys.modules.get(module)), path.partition("[")[0].partition(".")[0]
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


def find_layout(name: str) -> Layout | None:
    binding = _bindings.get(name)
    if binding is not None and binding.namespace.get(binding.variable) is binding.bound:
        return binding.layout
    if (cls := loaded_class(name)) is not None:
        cls = parametrized(cls, name)
        if layout := _layouts.get(cls) or _new_layout(cls):
            _bind(layout)
            return layout
    if binding is not None:
        return binding.layout
    moved = list(_registered.get(bare_name(name), {}).values())
    return moved[0] if len(moved) == 1 else None


def layout_for_parts(name: str, fields: Parts) -> Layout | None:
    """As `find_layout`, and the stored fields decide where the name alone does not."""
    if CONVERTED in fields and name in _converted_names:
        return _converted_names[name]
    layout = find_layout(name)
    if layout is None:
        fitting = [each for each in _successors(name) if _fits(each, fields)]
        return fitting[0] if len(fitting) == 1 else None
    return (
        layout
        if fields.keys() == layout.field_set
        else _namesakes.get(name, {}).get(frozenset(fields), layout)
    )


def _successors(name: str) -> list[Layout]:
    """The classes that one which is not in its module may have become."""
    module, bare = name.partition(":")[0], bare_name(name)
    found: Iterable[type] = list(_declared.get(bare, {}).values())
    if module.startswith("foldline."):
        found = classes_named(bare, "foldline.")
    elif found and module not in sys.modules and is_installed(module):
        return []  # it may well be there, and only a namesake of the schema's class
    return list(filter(None, (layout_of(parametrized(cls, name)) for cls in found)))


def _fits(layout: Layout, fields: Parts) -> bool:
    try:
        layout.build(layout.adapt(fields), {})
    except Unfit:
        return False
    return not layout.dropped(fields)


def build_instances(each: list[Parts]) -> list[Any]:
    """A chat holds thousands of models of a few classes, which are looked up and checked once."""
    names = [*map(itemgetter(TYPE), each)]
    models: dict[str, Model] = {}
    for name, keys in set(zip(names, map(tuple, each), strict=True)):
        layout = find_layout(name)
        if (
            not (isinstance(layout, Model) and layout.usual and keys == (TYPE, *layout.usual))
            or layout.upgrades
        ):
            return [*map(build_instance, each)]
        models[name] = layout
    for parts in each:
        del parts[TYPE]
    layouts, given = [*map(models.__getitem__, names)], map(dict.pop, each, repeat(FIELDS_SET))
    return Model.create_all(
        map(attrgetter("cls"), layouts), each, given, map(attrgetter("no_extras"), layouts)
    )


def build_instance(parts: Parts) -> Any:
    name, why = parts.pop(TYPE), ""
    try:
        layout = None if CONVERTED in parts else find_layout(name)
        if layout is not None and layout.is_usual(parts):
            return layout.create(parts)
        fields, rest = split_parts(parts)
        if (layout := layout_for_parts(name, fields)) is not None:
            return layout.build(layout.adapt(fields), rest)
    except Unfit as unfit:
        why = str(unfit)
    if not why and CONVERTED in parts:
        why = "this program has not loaded that class. Import it, or call register_type() for it"
    unloaded = Unloaded(name, *split_parts(parts), why)
    if TOLERANT.get():
        return unloaded
    raise UnavailableValue(unloaded.reason)
