"""Thawing the same stored value again and again, as a run does with the state of each step.

A copier is a function that gives a fresh copy. It has done the decoding once, and copies only what
is mutable.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import call
from typing import Any, Final

from msgspec import Struct
from msgspec.msgpack import Ext

from foldline.kernel.errors import UnavailableValue
from foldline.kernel.values.classes import find_layout
from foldline.kernel.values.comparing import shared_start
from foldline.kernel.values.form import ATOMS, TYPE, Code, Stored, unpack
from foldline.kernel.values.layouts import CONVERTED, FIELDS_SET, Layout, Model
from foldline.kernel.values.standard import IMMUTABLE
from foldline.kernel.values.thawing import thaw, thaw_strictly

Copier = Callable[[], Any]

_PLAIN_READS: Final = 3  # making a copier costs about as much as this many thaws
_SHORT: Final = 64
_only_atoms: Final = ATOMS.issuperset


_Recipe = tuple[Copier, list[tuple[Any, Copier]], Layout | None]
"""How to copy a value: a shallow copy, the mutable parts to replace in it, and its class if it has one."""


class _Read(Struct, frozen=True):
    stored: Stored
    count: int = 0  # of reads of this value, and of those that it grew from
    copier: Copier | None = None
    items: list[_Recipe] = []  # of a list


_UNREAD: Final = _Read(None)


class CopyCache(Struct):
    """For the latest value of each key. Threads that race here only repeat some work."""

    _reads: dict[str, _Read] = {}
    _spares: dict[str, tuple[Stored, Any]] = {}

    def spare(self, key: str, stored: Stored) -> Any:
        """One copy for all the readers who must have the value, but never look at it."""
        spare = self._spares.get(key)
        if spare is None or spare[0] is not stored:
            try:
                spare = self._spares[key] = stored, self.thaw(key, stored)
            except UnavailableValue:
                return thaw(stored)
        return spare[1]

    def thaw(self, key: str, stored: Stored) -> Any:
        last = self._reads.get(key, _UNREAD)
        if stored is last.stored and last.copier is not None:
            return last.copier()
        by_item = type(stored) is list
        if by_item and len(stored) < _SHORT and _only_atoms(map(type, stored)):
            return stored.copy()
        by_item = by_item and type(stored[-1]) not in ATOMS
        head = tail = 0  # how many items at either end it shares with the value before
        if by_item and type(last.stored) is list:
            head = shared_start(stored, last.stored)
            tail = shared_start(stored[head:][::-1], last.stored[head:][::-1])
        kept = head + tail
        count = last.count + 1 if stored is last.stored or (kept and 2 * kept >= len(stored)) else 1
        if count <= _PLAIN_READS:
            self._reads[key] = _Read(stored, count)
            return thaw_strictly(stored)
        if last.copier is not None and head and head == len(stored) == len(last.stored):
            self._reads[key] = _Read(stored, count, last.copier, last.items)
            return last.copier()
        items = []
        if by_item:
            head, tail = (head, tail) if last.items else (0, 0)
            changed = map(_recipe, stored[head : len(stored) - tail])
            items = [*last.items[:head], *changed, *last.items[len(last.items) - tail :]]
        copier = _list_copier(items) if by_item else _copier(_recipe(stored))
        self._reads[key] = _Read(stored, count, copier, items)
        return copier()


def _recipe(stored: Stored) -> _Recipe:
    if type(stored) is list or type(stored) is dict:
        return _of_container(stored, None)
    if type(stored) is Ext and stored.code == Code.INSTANCE:
        with suppress(Exception):  # then thawing adapts it to its class, or says what is wrong
            parts = unpack(stored)
            layout = None if CONVERTED in parts else find_layout(parts.pop(TYPE))
            if layout is not None:
                shallow, nested, _ = _of_container(parts, layout)
                if layout.build_unchanged(_copier((shallow, nested, None))()) is not None:
                    return shallow, nested, layout
    return partial(thaw_strictly, stored), [], None


def _of_container(stored: Any, layout: Layout | None) -> _Recipe:
    template, nested = stored.copy(), []
    for key, item in stored.items() if type(stored) is dict else enumerate(stored):
        cls = type(item)
        if cls in ATOMS or (layout and key == FIELDS_SET):  # a model makes a set of its own from that list
            continue
        if cls is Ext and item.code in IMMUTABLE:
            template[key] = thaw(item)
        elif (cls is list or cls is dict) and _only_atoms(map(type, item if cls is list else item.values())):
            nested.append((key, item.copy))
        else:
            nested.append((key, _copier(_recipe(item))))
    return template.copy, nested, layout


def _copier(recipe: _Recipe) -> Copier:
    shallow, nested, layout = recipe

    def copy() -> Any:
        value = shallow()
        for key, copier in nested:
            value[key] = copier()
        return value if layout is None else layout.create(value)

    return copy if nested or layout else shallow


def _list_copier(recipes: list[_Recipe]) -> Copier:
    """As a `_copier` for each item, without a call of Python code for each."""
    shallows, parts, layouts = zip(*recipes, strict=True)
    kinds, has_parts = set(map(type, layouts)), any(parts)

    def copy() -> list[Any]:
        rows = [*map(call, shallows)]
        for row, nested in zip(rows, parts, strict=True) if has_parts else ():
            for key, copier in nested:
                row[key] = copier()
        if kinds == {Model}:
            return Model.build_usual(layouts, rows)
        if kinds == {type(None)}:
            return rows
        return [layout.create(row) if layout else row for row, layout in zip(rows, layouts, strict=True)]

    return copy
