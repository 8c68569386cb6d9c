"""A copy of a stored list or dict that is made an item at a time."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from msgspec.msgpack import Ext

from foldline.kernel.errors import FoldlineError
from foldline.kernel.values.form import MAX_SIZE, Stored, encode
from foldline.kernel.values.freezing import freeze
from foldline.kernel.values.thawing import thaw


class LazyCopy:
    """For a function that provably cannot tell it from the value: one that only uses these methods.

    Any other stored value can stand here too, if the function does nothing but return it.
    """

    __slots__ = ("_items", "_own", "stored")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, stored: Stored) -> None:
        self.stored = self._items = stored
        self._own: dict[Any, None] = {}  # the places in `_items` that hold values, and not stored forms

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, key: Any) -> Any:
        self._items[key]  # raises what the value would
        self._open(self._places(key))
        return self._items[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(key) is slice and type(self._items) is list:  # it may move all the others
            self.whole()[key] = value
            self._own = dict.fromkeys(range(len(self)))
        else:
            self._writable()[key] = value
            self._own |= dict.fromkeys(self._places(key))

    @property
    def append(self) -> Callable[[Any], None]:
        append = self._writable().append  # a dict has none

        def append_own(item: Any, /) -> None:
            append(item)
            self._own[len(self) - 1] = None

        return append_own

    def _places(self, key: Any) -> Iterable[Any]:
        if type(self._items) is dict:
            return (key,)
        places = range(len(self))[key]
        return (places,) if type(places) is int else places

    def _open(self, places: Iterable[Any]) -> None:
        if closed := [place for place in places if place not in self._own]:
            items = self._writable()
            for place, item in zip(closed, thaw([*map(items.__getitem__, closed)]), strict=True):
                items[place], self._own[place] = item, None

    def _writable(self) -> Any:
        if self._items is self.stored:
            self._items = self.stored.copy()
        return self._items

    def whole(self) -> Any:
        """The value that it stands for."""
        if self._items is self.stored and type(self.stored) not in (list, dict):
            return thaw(self.stored)
        self._open(range(len(self)) if type(self._items) is list else self._items)
        return self._writable()

    def convert(self, function: Callable[[Any], Any]) -> None:
        """Replaces each item that has been copied or written, by what the function makes of it."""
        for place in self._own:
            self._items[place] = function(self._items[place])

    def instances(self) -> list[Any]:
        """The items of a list that may be objects of some class, to look at."""
        items = enumerate(self._items) if type(self._items) is list else ()
        return [x if n in self._own else thaw(x) for n, x in items if type(x) is Ext or n in self._own]

    def frozen(self) -> Stored:
        """The same as `freeze(self.whole())`."""
        if self._items is self.stored:
            return self.stored
        return frozen_at(self._own, self._items.copy(), self.stored) or freeze(self.whole())


def frozen_at(places: Collection[Any], items: Any, old: Stored) -> Stored:
    """Freezes, in place, the values at these places of a list or dict whose other items are those of `old`.

    Gives None if it cannot. `freeze` then says what is wrong, and where in the whole value.
    """
    is_list, may_grow = type(old) is list, False
    try:
        if not is_list and type(freeze(dict.fromkeys(places))) is not dict:  # a key is not text
            return None
        frozen = freeze([*map(items.__getitem__, places)])
    except FoldlineError:
        return None
    for place, item in zip(places, frozen, strict=True):
        is_old = place < len(old) if is_list else place in old
        before, after = encode(old[place]) if is_old else b"", encode(item)
        items[place] = old[place] if before == after else item
        may_grow |= len(after) > len(before)
    return None if may_grow and len(encode(items)) > MAX_SIZE else items
