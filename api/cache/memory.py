"""A cache that lives and ends with its process."""

import threading
from collections.abc import Mapping, Sequence
from heapq import heapify, heappop, heappush
from time import monotonic

from foldline.cache.base import BaseCache, FullKey, Namespace, ValueT
from foldline.kernel.values import Stored, freeze, thaw


class InMemoryCache(BaseCache[ValueT]):
    """Holds frozen copies. Each `get` and `set` frees all that has expired, under whatever key."""

    blocking = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[FullKey, tuple[Stored, float | None]] = {}
        self._deadlines: list[tuple[float, FullKey]] = []  # a heap; it may name entries since replaced

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        wanted = [(tuple(namespace), key) for namespace, key in keys]
        with self._lock:
            self._expire()
            found = {key: self._entries[key][0] for key in wanted if key in self._entries}
        return {key: thaw(stored) for key, stored in found.items()}

    def set(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        now = monotonic()
        entries = {
            k: (freeze(value), None if ttl is None else now + ttl) for k, (value, ttl) in pairs.items()
        }
        with self._lock:
            self._entries.update(entries)
            for key, (_, deadline) in entries.items():
                if deadline is not None:
                    heappush(self._deadlines, (deadline, key))
            self._expire()

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        with self._lock:
            if namespaces is None:
                self._entries = {}
            else:
                cleared = frozenset(map(tuple, namespaces))
                self._entries = {key: entry for key, entry in self._entries.items() if key[0] not in cleared}
            self._expire()

    def _expire(self) -> None:
        now = monotonic()
        if len(self._deadlines) > 2 * len(self._entries):
            self._deadlines = [(at, key) for key, (_, at) in self._entries.items() if at is not None]
            heapify(self._deadlines)
        while self._deadlines and self._deadlines[0][0] <= now:
            deadline, key = heappop(self._deadlines)
            if key in self._entries and self._entries[key][1] == deadline:
                del self._entries[key]
