"""Freezing a long list or dict that a node has changed in a few places and returned whole."""

import marshal
from contextlib import suppress
from typing import Any, Final

from msgspec import Struct

from foldline.kernel.errors import FoldlineError
from foldline.kernel.values.comparing import same
from foldline.kernel.values.form import MAX_SIZE, Stored, encode
from foldline.kernel.values.freezing import freeze, freeze_plain

_CHUNK: Final = 24
_LONG: Final = 4 * _CHUNK
_MAX_REMEMBERED: Final = 2**24  # bytes
_NO_REFERENCES: Final = 2  # the last version of marshal whose bytes do not depend on reference counts
_CONTAINERS: Final = (list, dict)


class Refreezer(Struct):
    """Finds unchanged chunks of plain data without walking them in Python. Races only repeat work.

    `==` alone takes 1 for True, and an enum for its text. marshal's bytes tell those apart, and all other
    types except buffers, which plain data has none of. They are only compared, and never loaded.
    """

    _chunks: dict[bytes, list[Stored]] = {}  # the stored form of plain chunks, by marshal's bytes
    _size: int = 0

    def freeze(self, value: Any, old: Stored) -> Stored:
        """The same as `freeze(value)`. It is quicker, the more of `old` the value repeats in place."""
        cls = type(old)
        if cls in _CONTAINERS and len(old) >= _LONG and type(value) is cls and len(value) >= _LONG:
            with suppress(FoldlineError):  # `freeze` raises it again, with its place in the whole value
                if (stored := self._in_chunks(value, old)) is not None:
                    return stored
        return freeze(value)

    def _in_chunks(self, value: Any, old: Stored) -> Stored:
        if type(value) is list:
            return self._items(value, old)
        keys, is_plain = freeze_plain(dict.fromkeys(value))
        items = self._items([*value.values()], [*map(old.get, value)]) if is_plain else None
        return items and dict(zip(keys, items, strict=True))

    def _items(self, items: list[Any], old: list[Stored]) -> list[Stored] | None:
        if type(old[0]) not in _CONTAINERS:  # `freeze` is as quick for atoms, and instances are not plain
            return None
        stored: list[Stored] = []
        size = 0

        def freeze_up_to(end: int) -> int:
            if end == len(stored):
                return 0
            stored.extend(changed := freeze(items[len(stored) : end]))
            return len(encode(changed))

        for start in range(0, len(items), _CHUNK):
            if known := self._unchanged(items[start : start + _CHUNK], old[start : start + _CHUNK]):
                size += freeze_up_to(start) + known[1]
                stored += known[0]
                if size > MAX_SIZE // 2:  # `freeze` knows the exact limit
                    return None
        return stored if stored and size + freeze_up_to(len(items)) <= MAX_SIZE // 2 else None

    def _unchanged(self, items: list[Any], old: list[Stored]) -> tuple[list[Stored], int] | None:
        """The stored form of a chunk that equals `old`, and about its size."""
        try:
            if items != old:  # this also keeps from marshal what is cyclic or huge
                return None
            data = marshal.dumps(items, _NO_REFERENCES)
        except Exception:  # an array's `==` has no truth value, and marshal knows no class
            return None
        if (stored := self._chunks.get(data)) is None:
            stored, is_plain = freeze_plain(items)
            stored = old if same(stored, old) else stored  # `diff` passes quickly over the same objects
            if is_plain:
                if self._size > _MAX_REMEMBERED:
                    self._chunks, self._size = {}, 0
                self._chunks[data] = stored
                self._size += len(data)
        return stored, len(data)
