"""Thawing nearly the same value at each step of a run, and freezing it again when a node returns it."""

from contextlib import suppress
from typing import Any, Final

from msgspec import Struct

from foldline.kernel.errors import FoldlineError, UnavailableValue
from foldline.kernel.values.comparing import shared_start
from foldline.kernel.values.form import ATOMS, MAX_SIZE, Stored, encode
from foldline.kernel.values.freezing import freeze
from foldline.kernel.values.lazy_copy import LazyCopy
from foldline.kernel.values.recipes import Copier, Recipes, copier_of, recipe_of
from foldline.kernel.values.thawing import thaw, thaw_strictly

_PLAIN_READS: Final = 2  # making recipes costs about as much as this many thaws
_SHORT: Final = 64
_LAZY: Final = 24  # items, from which a `LazyCopy` beats a real one
_FEW: Final = 8  # items, which are frozen sooner than compared
_only_atoms: Final = ATOMS.issuperset


class _Read(Struct, frozen=True):
    stored: Stored
    items: list[Stored] = []  # of a list, or the values of a dict
    count: int = 0  # of reads of this value, and of those that it grew from
    copier: Copier | None = None
    recipes: Recipes | None = None  # of the items


_UNREAD: Final = _Read(None)


def _items_of(stored: Stored) -> list[Stored]:
    """Nothing, unless it seems to be a list or dict of records."""
    items = stored if type(stored) is list else [*stored.values()] if type(stored) is dict else []
    return items if items and type(items[-1]) not in ATOMS else []


def _shared_ends(new: list[Stored], old: list[Stored]) -> tuple[int, int]:
    head = shared_start(new, old)
    return head, 0 if head == len(old) else shared_start(new[head:][::-1], old[head:][::-1])


class CopyCache(Struct):
    """For the latest value of each key. Threads that race here only repeat some work."""

    _reads: dict[str, _Read] = {}
    _spares: dict[str, tuple[Stored, Any]] = {}
    _checked: dict[str, tuple[Stored, list[Stored]]] = {}

    def settled(self) -> "CopyCache | None":
        """What it has made recipes for, for a last reader, for whom making more would not pay."""
        reads = self._reads and {key: read for key, read in self._reads.items() if read.copier}
        return CopyCache(reads) if reads else None

    def spare(self, key: str, stored: Stored) -> Any:
        """One copy for all the readers who must have the value, but never look at it."""
        old, value = self._spares.get(key, (None, None))
        if old is not stored:
            try:
                head, tail = _shared_ends(stored, old) if type(stored) is type(old) is list else (0, 0)
                if head or tail:
                    changed = thaw_strictly(stored[head : len(stored) - tail])
                    value = value[:head] + changed + value[len(old) - tail :]
                else:
                    value = self.thaw(key, stored)
            except UnavailableValue:
                return thaw(stored)
            self._spares[key] = stored, value
        return value

    def lazily(self, key: str, stored: Stored) -> Any:
        """A `LazyCopy`, if that pays. What cannot be thawed raises now, and not in the middle of a node."""
        if (type(stored) is not list and type(stored) is not dict) or len(stored) < _LAZY:
            return self.thaw(key, stored)
        old, checked = self._checked.get(key, (None, []))
        if old is not stored:
            items = [*stored.values()] if isinstance(stored, dict) else stored
            head, tail = _shared_ends(items, checked)
            thaw_strictly(items[head : len(items) - tail])
            self._checked[key] = stored, items
        return LazyCopy(stored)

    def thaw(self, key: str, stored: Stored) -> Any:
        """The same as `thaw_strictly(stored)`."""
        if type(stored) is list and len(stored) < _SHORT and _only_atoms(map(type, stored)):
            return stored.copy()
        last = self._reads.get(key, _UNREAD)
        if stored is last.stored and last.copier is not None:
            return last.copier()
        items = _items_of(stored)
        head, tail = _shared_ends(items, last.items)
        is_similar = stored is last.stored or 0 < len(items) <= 2 * (head + tail)
        count = last.count + 1 if is_similar else 1
        if count <= _PLAIN_READS:
            self._reads[key] = _Read(stored, items, count)
            return thaw_strictly(stored)
        if not items:
            copier, recipes = copier_of(recipe_of(stored)), None
        else:
            before = last.recipes
            recipes = (
                Recipes(items[head : len(items) - tail], before, head, tail) if before else Recipes(items)
            )
            copy = recipes.copy
            copier = copy if stored is items else lambda: dict(zip(stored, copy(), strict=True))
        self._reads[key] = _Read(stored, items, count, copier, recipes)
        return copier()

    def freeze(self, key: str, value: Any) -> Stored:
        """The same as `freeze(value)`. Items that are unchanged copies from the last read are not walked."""
        last = self._reads.get(key)
        if not (last and last.recipes) or len(last.items) < _FEW or type(value) is not type(last.stored):
            return freeze(value)
        cls = type(value)
        items = value if cls is list else [*value.values()]
        if (places := last.recipes.changed(items)) is not None:
            with suppress(FoldlineError):  # `freeze` raises it again, with its place in the whole value
                stored = last.items[: len(items)]
                changed = freeze([*map(items.__getitem__, places), *items[len(stored) :]])
                for place, item in zip(places, changed, strict=False):
                    stored[place] = item
                stored += changed[len(places) :]
                keys = freeze(dict.fromkeys(value)) if cls is dict else {}
                if type(keys) is dict:
                    whole = stored if cls is list else dict(zip(keys, stored, strict=True))
                    at_most = last.recipes.size + len(encode([changed, keys]))
                    if at_most <= MAX_SIZE or len(encode(whole)) <= MAX_SIZE:
                        return whole
        return freeze(value)
