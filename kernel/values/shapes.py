"""Visiting the parts of many similar values a column at a time, so that the loops run in C."""

from collections.abc import Callable
from functools import reduce
from itertools import chain, compress, islice, repeat
from operator import is_, itemgetter
from typing import Any, Final

from msgspec import Struct
from msgspec.msgpack import Ext

from foldline.kernel.values.form import MAX_SIZE

_NOTED: Final = frozenset({list, dict, tuple, Ext, bytes})
_WIDE: Final = 32  # keys, from which a dict's values are one column
_EACH: Final = None
"""Stands for all the items of a list, or all the values of a dict."""

fields_of: Final = itemgetter(1)
"""In a template, an instance is a tuple: its class or layout, a dict of its fields, and maybe more."""


class Shape(Struct, frozen=True):
    """Where a column of templates holds anything but text, numbers and other values that copies share."""

    kinds: frozenset[type] = frozenset()  # here, or further in
    parts: "dict[str | None, Shape]" = {}

    def __or__(self, other: "Shape") -> "Shape":
        if self == other:
            return self
        parts = self.parts | {key: self.parts.get(key, part) | part for key, part in other.parts.items()}
        if len(parts) > _WIDE or (_EACH in parts and len(parts) > 1):
            parts = {_EACH: reduce(Shape.__or__, parts.values())}
        return Shape(self.kinds | other.kinds, parts)

    def columns(self) -> int:
        return 1 + sum(map(Shape.columns, self.parts.values()))


def shape_of(templates: list[Any]) -> Shape:
    kinds = _NOTED.intersection(map(type, templates))
    lists = _those(list, templates) if list in kinds else []
    dicts = _those(dict, templates) if dict in kinds else []
    if tuple in kinds:
        dicts += map(fields_of, _those(tuple, templates))
    columns: dict[str | None, list[Any]]
    if lists or len(keys := set().union(*dicts)) > _WIDE:
        columns = {_EACH: [*chain(*lists, *map(dict.values, dicts))]}
    else:
        columns = {key: [*map(dict.get, dicts, repeat(key))] for key in keys}
    parts = {
        key: shape_of(cells) for key, cells in columns.items() if not _NOTED.isdisjoint(map(type, cells))
    }
    return Shape(kinds.union(*[part.kinds for part in parts.values()]), parts)


def _those(kind: type, values: list[Any]) -> list[Any]:
    return [value for value in values if type(value) is kind]


def by_group(
    label: Callable[[Any], Any], values: list[Any], convert: Callable[[list[Any]], Any]
) -> list[Any]:
    """Converts those with the same label together, and gives the results in the order of `values`."""
    if len(distinct := set(map(label, values))) == 1:
        return convert(values)  # type: ignore[no-any-return]
    labels = [*map(label, values)]
    results = {one: iter(convert([*compress(values, map(is_, labels, repeat(one)))])) for one in distinct}
    return [*map(next, map(results.__getitem__, labels))]


class Visitor(Struct, frozen=True):
    """Copies the lists and dicts that lead to the `wanted` kinds. `convert` gets the other columns."""

    wanted: frozenset[type]
    convert: Callable[[list[Any], Shape], list[Any]]

    def visit(self, values: list[Any], shape: Shape) -> list[Any]:
        if self.wanted.isdisjoint(shape.kinds):
            return values
        return by_group(type, values, lambda group: self._visit_alike(group, shape))

    def _visit_alike(self, values: list[Any], shape: Shape) -> list[Any]:
        kind = type(values[0])
        if kind is dict:
            return self.visit_dicts(values, shape)
        if kind is not list:
            return self.convert(values, shape)
        if _EACH not in shape.parts:
            return [*map(list.copy, values)]
        return [*map(list, map(islice, repeat(self._visit_each(values, shape)), map(len, values)))]

    def visit_dicts(self, dicts: list[dict[Any, Any]], shape: Shape) -> list[dict[Any, Any]]:
        if _EACH in shape.parts:
            return [*map(dict, map(zip, dicts, repeat(self._visit_each([*map(dict.values, dicts)], shape))))]
        rows = [*map(dict.copy, dicts)]
        for key, part in shape.parts.items():
            if not self.wanted.isdisjoint(part.kinds):
                try:
                    holders, cells = rows, [*map(itemgetter(key), rows)]
                except KeyError:
                    holders = [row for row in rows if key in row]
                    cells = [*map(itemgetter(key), holders)]
                for row, cell in zip(holders, self.visit(cells, part), strict=True):
                    row[key] = cell
        return rows

    def _visit_each(self, containers: list[Any], shape: Shape) -> Any:
        if sum(map(len, containers)) > MAX_SIZE:  # one long list, many times over
            raise OverflowError
        return iter(self.visit([*chain.from_iterable(containers)], shape.parts[_EACH]))
