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
from foldline.kernel.values.layouts import CONVERTED
from foldline.kernel.values.thawing import thaw, thaw_strictly

Copier = Callable[[], Any]

_PLAIN_READS: Final = 3  # making a copier costs about as much as this many thaws
_SHORT: Final = 64
_IMMUTABLE: Final = frozenset({Code.DECIMAL, Code.UUID, Code.DATE, Code.TIME, Code.DATETIME, Code.TIMEDELTA})


class _Read(Struct, frozen=True):
    stored: Stored
    count: int = 0  # of reads of this value, and of those that it grew from
    copier: Copier | None = None
    items: list[Copier] = []  # of a list


_UNREAD: Final = _Read(None)


class CopyCache:
    """For the latest value of each key. Threads that race here only repeat some work."""

    def __init__(self) -> None:
        self._reads: dict[str, _Read] = {}
        self._spares: dict[str, tuple[Stored, Any]] = {}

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
        if by_item and len(stored) < _SHORT and ATOMS.issuperset(map(type, stored)):
            return stored.copy()
        by_item = by_item and type(stored[-1]) not in ATOMS
        kept = shared_start(stored, last.stored) if by_item and type(last.stored) is list else 0
        count = last.count + 1 if stored is last.stored or (kept and 2 * kept >= len(stored)) else 1
        if count <= _PLAIN_READS:
            self._reads[key] = _Read(stored, count)
            return thaw_strictly(stored)
        items = last.items[:kept]
        if by_item:
            items += map(_copier, stored[len(items) :])
        copier = (lambda: [*map(call, items)]) if by_item else _copier(stored)
        self._reads[key] = _Read(stored, count, copier, items)
        return copier()


def _copier(stored: Stored) -> Copier:
    if type(stored) is list or type(stored) is dict:
        return _container(stored)
    if type(stored) is Ext and stored.code == Code.INSTANCE:
        with suppress(Exception):  # then `thaw` adapts it to its class, or says what is wrong
            if (copier := _instance(unpack(stored))) is not None:
                return copier
    return partial(thaw_strictly, stored)


def _container(stored: Any) -> Copier:
    template, nested = stored.copy(), []
    for key, item in stored.items() if type(stored) is dict else enumerate(stored):
        if type(item) is Ext and item.code in _IMMUTABLE:
            template[key] = thaw(item)
        elif type(item) not in ATOMS:
            nested.append((key, _copier(item)))

    def copy() -> Any:
        value = template.copy()
        for key, copier in nested:
            value[key] = copier()
        return value

    return copy if nested else template.copy


def _instance(parts: dict[str, Stored]) -> Copier | None:
    if CONVERTED in parts:
        return None
    layout, fields = find_layout(parts.pop(TYPE)), _container(parts)
    if layout is None or layout.build_unchanged(fields()) is None:
        return None
    return lambda: layout.create(fields())
