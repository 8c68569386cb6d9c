"""Thawing nearly the same value at each step of a run, and freezing it again when a node returns it."""

from itertools import compress, count
from operator import eq, is_not
from typing import Any, Final

from msgspec import Struct

from foldline.kernel.errors import UnavailableValue
from foldline.kernel.values.comparing import carried_over
from foldline.kernel.values.form import ATOMS, Stored
from foldline.kernel.values.freezing import freeze
from foldline.kernel.values.lazy_copy import LazyCopy, frozen_at
from foldline.kernel.values.recipes import Recipes
from foldline.kernel.values.thawing import thaw, thaw_strictly

_PLAIN_READS: Final = 2  # making recipes costs about as much as this many thaws
_SHORT: Final = 64
_MANY: Final = 24  # items, from which a `LazyCopy` pays, and so do recipes for a value that changes
_FEW: Final = 8  # items, which are frozen sooner than compared
_only_atoms: Final = ATOMS.issuperset


class _Read(Struct, frozen=True):
    stored: Stored
    items: list[Stored]
    count: int  # of reads of this value, and of those that it grew from; 0 if it replaced another
    recipes: Recipes | None = None  # of the items


def _items_of(stored: Stored) -> list[Stored]:
    """The records in a list or dict. Any other value is its own only item."""
    items = stored if type(stored) is list else [*stored.values()] if type(stored) is dict else ()
    return items if items and type(items[-1]) not in ATOMS else [stored]


def _whole(stored: Stored, items: list[Stored], copies: list[Any]) -> Any:
    """The value, from a copy of each of `_items_of(stored)`."""
    if items is stored:
        return copies
    return copies[0] if items[0] is stored else dict(zip(stored, copies, strict=True))


class CopyCache(Struct):
    """For the latest value of each key. Threads that race here only repeat some work."""

    _reads: dict[str, _Read] = {}
    _spares: dict[str, tuple[Stored, list[Stored], list[Any]]] = {}

    def settled(self) -> "CopyCache | None":
        """What it has made recipes for, for a last reader, for whom making more would not pay."""
        reads = self._reads and {key: read for key, read in self._reads.items() if read.recipes}
        return CopyCache(reads) if reads else None

    def spare(self, key: str, stored: Stored) -> Any:
        """One copy for all the readers who must have the value, but never look at it."""
        try:
            if key not in self._spares and len(_items_of(stored)) >= _MANY:
                # Other readers will follow, if only the caller, so recipes are made at once.
                read = _next_read(self._reads.get(key), stored)
                self._spares[key] = stored, read.items, self._recipes(key, read).copy()
            return _whole(stored, *self._spare_items(key, stored))
        except UnavailableValue:
            return thaw(stored)

    def _recipes(self, key: str, read: _Read) -> Recipes:
        recipes = read.recipes or Recipes(read.items)
        self._reads[key] = _Read(read.stored, read.items, read.count, recipes)
        return recipes

    def _spare_items(self, key: str, stored: Stored) -> tuple[list[Stored], list[Any]]:
        old, items, copies = self._spares.get(key) or (None, [], [])
        if old is not stored:
            old_items, items = items, _items_of(stored)
            places, copies = carried_over(items, old_items, copies)
            for place, copy in zip(places, thaw_strictly([*map(items.__getitem__, places)]), strict=True):
                copies[place] = copy
            self._spares[key] = stored, items, copies
        return items, copies

    def lazily(self, key: str, stored: Stored) -> Any:
        """A `LazyCopy`, if that pays. What cannot be thawed raises now, and not in the middle of a node."""
        if (type(stored) is not list and type(stored) is not dict) or len(stored) < _MANY:
            return self.thaw(key, stored)
        self._spare_items(key, stored)
        return LazyCopy(stored)

    def thaw(self, key: str, stored: Stored) -> Any:
        """The same as `thaw_strictly(stored)`."""
        if type(stored) is list and len(stored) < _SHORT and _only_atoms(map(type, stored)):
            return stored.copy()
        read = self._reads[key] = _next_read(self._reads.get(key), stored)
        return _whole(stored, read.items, read.recipes.copy()) if read.recipes else thaw_strictly(stored)

    def freeze(self, key: str, value: Any) -> Stored:
        """The same as `freeze(value)`. Items that are unchanged copies from the last read are not walked."""
        last = self._reads.get(key)
        if not (last and last.count and type(value) is type(old := last.stored)):
            return freeze(value)
        if len(last.items) < _FEW or 2 * len(value) < len(old):
            return freeze(value)
        items = value if type(old) is list else [*value.values()]
        if (places := self._recipes(key, last).changed(items)) is None:
            return freeze(value)
        mixed: Any = last.items[: len(items)] + items[len(old) :]
        if type(old) is dict:
            places = sorted({*places, *compress(count(), map(is_not, value, old))})
        for place in places:
            mixed[place] = items[place]
        places += range(len(old), len(items))
        if type(old) is dict:
            mixed, places = dict(zip(value, mixed, strict=True)), [*map([*value].__getitem__, places)]
        return frozen_at(places, mixed, old) or freeze(value)


def _next_read(last: _Read | None, stored: Stored) -> _Read:
    if last and last.recipes and stored is last.stored:
        return last
    items = _items_of(stored)
    if last is None:
        return _Read(stored, items, 1)
    if stored is not last.stored:
        places, kept = carried_over(items, last.items, last.recipes.templates if last.recipes else [])
        if 2 * len(places) <= len(items):
            if last.recipes:
                return _Read(stored, items, last.count, Recipes(items, last.recipes, places, kept))
        elif 2 * sum(map(eq, items, last.items)) < len(items):  # else the same items were frozen anew
            return _Read(stored, items, 0)
    pays = last.count >= _PLAIN_READS and (len(items) >= _MANY or stored is last.stored)
    return _Read(stored, items, last.count + 1, Recipes(items) if pays or last.recipes else None)
