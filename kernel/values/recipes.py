"""Copying stored items without decoding them again, and finding the copies that came back unchanged.

Each item is decoded once, to a template that no user code ever sees. Copies share its immutable parts,
and get new ones for the rest. What a template cannot hold stays in it as an `Ext`, for each copy to thaw.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from itertools import compress, count, repeat
from operator import itemgetter, ne
from typing import Any, Final

import msgspec
from msgspec.msgpack import Ext

from foldline.kernel.values.classes import find_layout, layout_of
from foldline.kernel.values.form import TYPE, Code, Stored, encode, unpack
from foldline.kernel.values.layouts import CONVERTED, Converted, Model
from foldline.kernel.values.shapes import Shape, Visitor, by_group, fields_of, shape_of
from foldline.kernel.values.standard import IMMUTABLE
from foldline.kernel.values.thawing import build, thaw_strictly

_INSTANCE: Final = int(Code.INSTANCE)
_MUTABLE: Final = frozenset({list, dict, tuple, Ext})
_CLASS, _GIVEN, _EXTRAS = map(itemgetter, (0, 2, 3))  # of a model's template
_COLUMN: Final = 100  # bytes, which are thawed in the time that it takes to begin a column


@cache
def _exact_packer() -> Callable[[Any], bytes]:
    """Its bytes tell apart what `==` does not: 1 and True, 0.0 and -0.0, the order of keys.

    Anything that is not exactly a list, a dict or an atom is packed as its id, so it matches only an object
    that the template shares. msgspec would pack an enum as its value, and a subclass as its base.
    """
    import ormsgpack as pack  # most programs never need it

    exact = pack.OPT_PASSTHROUGH_SUBCLASS | pack.OPT_PASSTHROUGH_ENUM | pack.OPT_PASSTHROUGH_TUPLE
    exact |= pack.OPT_PASSTHROUGH_DATACLASS | pack.OPT_PASSTHROUGH_DATETIME | pack.OPT_PASSTHROUGH_UUID
    return partial(pack.packb, default=id, option=exact)


def _template_of(code: int, data: Any) -> Any:
    if code in IMMUTABLE:
        return build(code, data)
    try:
        parts = _decode(data) if code == _INSTANCE else {}
        if parts and CONVERTED not in parts and (layout := find_layout(parts.pop(TYPE))):
            real = parts
            for name in layout.upgrades:
                if type(parts[name]) in _MUTABLE:
                    real = real | {name: thaw_strictly(unpack(Ext(code, data))[name])}
            if layout.is_usual(real):
                if type(layout) is Model:
                    return layout.template(parts)
                return layout.create(parts) if issubclass(layout.cls, Enum) else (layout, parts)
    except Exception:  # thawing adapts it to its class, or says what is wrong
        pass
    return Ext(code, bytes(data))


_decode: Final = msgspec.msgpack.Decoder(ext_hook=_template_of).decode


def _copied(templates: list[Any], shape: Shape) -> list[Any]:
    def instances(group: list[Any]) -> list[Any]:
        rows = _copier.visit_dicts([*map(fields_of, group)], shape)
        if len(group[0]) > 2:
            classes, given, extras = map(_CLASS, group), map(_GIVEN, group), map(_EXTRAS, group)
            return Model.create_all(classes, rows, given, extras)
        return [layout.create(row) for (layout, _), row in zip(group, rows, strict=True)]

    kind = type(templates[0])
    if kind is tuple:
        return by_group(len, templates, instances)
    return thaw_strictly(templates) if kind is Ext else templates


def _as_templates(values: list[Any], shape: Shape) -> list[Any]:
    """What equals a template if the value is an unchanged copy of it."""
    kind = type(values[0])
    if kind is bytearray or kind is memoryview:  # they would pass for bytes
        return [object()] * len(values)
    layout = None if kind.__module__ == "builtins" or issubclass(kind, Enum) else layout_of(kind)
    if layout is None or type(layout) is Converted:
        return values
    if type(layout) is Model and not _holds_instances(shape):
        return [*map(Model.slots_of, values)]
    if type(layout) is Model:
        classes, rows, *rest = zip(*map(Model.slots_of, values), strict=True)
        return [*zip(classes, _describer.visit_dicts([*rows], shape), *rest, strict=True)]
    parts = _describer.visit_dicts([*map(layout.split, values)], shape)
    for each in parts:
        del each[TYPE]
    return [*zip(repeat(layout), parts)]


def _fields_only(templates: list[Any], shape: Shape) -> list[Any]:
    """The rest of an instance's template is compared exactly by `==`, and could not be packed."""
    if type(templates[0]) is not tuple:
        return templates
    rows = [*map(fields_of, templates)]
    return _stripper.visit_dicts(rows, shape) if _holds_instances(shape) else rows


def _holds_instances(shape: Shape) -> bool:
    return any(not _describer.wanted.isdisjoint(part.kinds) for part in shape.parts.values())


_copier: Final = Visitor(_MUTABLE, _copied)
_describer: Final = Visitor(frozenset({tuple, bytes}), _as_templates)
_stripper: Final = Visitor(frozenset({tuple}), _fields_only)


class Recipes:
    """The templates of a list's items, and the one shape that covers them all."""

    __slots__ = ("_items", "_pays", "_shape", "_size", "templates")

    def __init__(
        self,
        items: list[Stored],
        before: "Recipes | None" = None,
        places: Sequence[int] = (),
        kept: Any = None,
    ) -> None:
        """With `before`, `kept` holds the templates of all the items but those at `places`."""
        new = [*map(items.__getitem__, places)] if before else items
        encoded, shape = encode(new), shape_of(new)
        if Ext in shape.kinds:
            shape = shape_of(new := _decode(encoded))
        for place, template in zip(places, new, strict=False):
            kept[place] = template
        self._items, self.templates = items, kept or new
        self._shape: Shape = before._shape | shape if before else shape
        self._size: int = len(encoded) + (before._size if before else 0)  # at least that of the items
        self._pays = self._shape.columns() * _COLUMN <= self._size  # else they have little in common

    def copy(self) -> list[Any]:
        if self._pays:
            with suppress(Exception):  # thawing says what is wrong
                return [*_copier.visit(self.templates, self._shape)]
        copies: list[Any] = thaw_strictly(self._items)
        return copies

    def changed(self, items: list[Any]) -> list[int] | None:
        """The places where `items` may differ from a fresh copy.

        None if most of them do, or if it cannot tell which. Places past the end of either do not count.
        """
        expected, shape, pack = self.templates[: len(items)], self._shape, _exact_packer()
        try:
            given = _describer.visit(items[: len(expected)], shape)
            places = [*compress(count(), map(ne, given, expected))]
            if 2 * len(places) > len(given):
                return None
            for place in places:  # what is left equals a template, and so is neither cyclic nor huge
                given[place] = expected[place]
            is_same = pack(_stripper.visit(given, shape)) == pack(_stripper.visit(expected, shape))
        except Exception:  # `!=` runs users' code, and an array's gives no truth value
            return None
        return places if is_same else None
