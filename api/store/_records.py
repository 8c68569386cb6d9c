"""The layout of store items in a backend's records.

Records have no compare-and-swap, so nothing here overwrites an item. Each put writes a new
*version* under a key of its own, and deletes the versions it saw; the highest version is the item.
So neither a sweep nor a refresh can undo a put that it did not see, in any process.

    si <namespace> 00 <key> 00 <version>      the body
    si <namespace> 00 <key> 00 <version> r    when it was last read, if it expires
    so <namespace> 00 <created> <key> 00 <version>    puts a namespace's items in order of creation

Each label ends in 01, and 00 and 01 are escaped in text. Namespaces therefore sort as tuples do,
and one is a prefix of another only by whole labels.
"""

import os
import re
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Final, NamedTuple

from foldline.kernel.errors import LimitExceeded
from foldline.kernel.log import MAX_RECORD_KEY, REPLAYING, EventStore
from foldline.store.base import Namespace

_ITEMS: Final = b"si"
_ORDER: Final = b"so"
_READ: Final = b"r"
_VERSION: Final = struct.Struct(">Q4sQQ")
_TIME: Final = 8
MAX_NAME: Final = MAX_RECORD_KEY - len(_ORDER) - _TIME - _VERSION.size

Page = Sequence[tuple[bytes, bytes]]

_FIRST_PAGE: Final = 16
_LARGEST_PAGE: Final = 256


def now() -> int:
    """Microseconds since the epoch, as are all times here."""
    return time.time_ns() // 1000


def _escape(text: str) -> bytes:
    return re.sub(rb"[\0-\2]", lambda m: bytes([2, m[0][0] + 2]), text.encode(errors="surrogatepass"))


def _unescape(data: bytes) -> str:
    return re.sub(rb"\x02(.)", lambda m: bytes([m[1][0] - 2]), data).decode(errors="surrogatepass")


def _labels(namespace: Namespace) -> bytes:
    return b"".join(_escape(label) + b"\1" for label in namespace)


def name_of(namespace: Namespace, key: str) -> bytes:
    """The bytes that stand for an item, whatever its version."""
    name = _labels(namespace) + b"\0" + _escape(key) + b"\0"
    if len(name) > MAX_NAME:
        raise LimitExceeded(f"a namespace and key take {len(name)} bytes together; the limit is {MAX_NAME}")
    return name


class Version(NamedTuple):
    """Ordered as its bytes are."""

    name: bytes
    updated: int
    nonce: bytes
    created: int
    lifetime: int  # 0 for an item that never expires

    @property
    def namespace(self) -> Namespace:
        return tuple(map(_unescape, self.name.partition(b"\0")[0].split(b"\1")[:-1]))

    @property
    def key(self) -> str:
        return _unescape(self.name.split(b"\0")[1])

    @property
    def body_key(self) -> bytes:
        return _ITEMS + self.name + _VERSION.pack(*self[1:])

    @property
    def order_key(self) -> bytes:
        labels, _, key = self.name.partition(b"\0")
        return _ORDER + labels + b"\0" + self.created.to_bytes(_TIME) + key + _VERSION.pack(*self[1:])


def _version_at(record_key: bytes) -> Version:
    labels, _, rest = record_key[len(_ITEMS) :].partition(b"\0")
    key, _, version = rest[_TIME if record_key.startswith(_ORDER) else 0 :].partition(b"\0")
    return Version(labels + b"\0" + key + b"\0", *_VERSION.unpack_from(version))


class Entry(NamedTuple):
    version: Version
    body: bytes


class Write(NamedTuple):
    body: bytes
    lifetime: int


def _live(version: Version, records: Mapping[bytes, bytes]) -> Entry | None:
    body = records.get(key := version.body_key)
    if body is None:
        return None
    used = max(version.updated, int.from_bytes(records.get(key + _READ, b"")))
    return None if version.lifetime and used + version.lifetime <= now() else Entry(version, body)


class _Versions(NamedTuple):
    """All that the records hold for one item."""

    seen: list[Version]
    current: Entry | None

    @classmethod
    def among(cls, found: Iterable[tuple[bytes, bytes]]) -> "_Versions":
        records = dict(found)
        seen = sorted(set(map(_version_at, records)))
        written = [version for version in seen if version.body_key in records]
        return cls(seen, _live(written[-1], records) if written else None)

    def garbage(self) -> list[Version]:
        return [version for version in self.seen if self.current is None or version != self.current.version]


def _deletions(versions: Iterable[Version]) -> dict[bytes, bytes | None]:
    return {key: None for v in versions for key in (v.body_key, v.body_key + _READ, v.order_key)}


class Records:
    """Every call to the backend can be repeated: writing a version twice writes it once."""

    def __init__(self, event_store: EventStore) -> None:
        self._backend, self._with_retry = event_store.backend, event_store.with_retry
        self._lock = threading.Lock()
        self._last_stamp = 0

    def get(self, name: bytes) -> Entry | None:
        return self._versions(name).current

    def write(self, writes: Mapping[bytes, Write | None]) -> list[Version]:
        """Puts or deletes the named items, all or none. Gives the versions that they had."""
        replaced: list[Version] = []
        changes: dict[bytes, bytes | None] = {}
        for name, write in writes.items():
            seen, current = self._versions(name)
            changes |= _deletions(seen)
            replaced += seen
            if write is not None:
                updated = max(self._stamp(), seen[-1].updated + 1 if seen else 0)
                created = current.version.created if current else updated
                version = Version(name, updated, os.urandom(4), created, write.lifetime)
                changes |= {version.body_key: write.body, version.order_key: b"-"}
        self._put(changes)
        # Of two writers that did not see each other, the later one sees both now.
        self._put(_deletions(v for name in writes if writes[name] for v in self._versions(name).garbage()))
        return replaced

    def refresh(self, versions: Iterable[Version]) -> None:
        """Start the lifetime of these versions again."""
        self._put({v.body_key + _READ: now().to_bytes(_TIME) for v in versions if v.lifetime})

    def by_name(self, namespace: Namespace) -> Iterator[Entry]:
        """The live items in and below a namespace, in the order that is cheapest to read."""
        return filter(None, (item.current for item in self._items(_ITEMS + _labels(namespace))))

    def by_age(self, namespace: Namespace, narrow: Callable[[Page], Page] = list) -> Iterator[Entry]:
        """The live items in and below a namespace: by namespace, and in each the oldest first.

        `narrow` may drop order keys from each page, before their bodies are loaded.
        """
        given = set()
        for page in self._pages(_ORDER + _labels(namespace)):
            for entry in self.load([_version_at(key) for key, _ in narrow(page)]):
                if entry is not None and entry.version.name not in given:
                    given.add(entry.version.name)
                    yield entry

    def load(self, versions: Sequence[Version]) -> list[Entry | None]:
        """The entries at these versions, or what has replaced them since they were listed."""
        keys = [v.body_key for v in versions] + [v.body_key + _READ for v in versions if v.lifetime]
        records = self._with_retry(self._backend.get_records, keys) if keys else {}
        return [_live(v, records) if v.body_key in records else self.get(v.name) for v in versions]

    def namespaces(self, namespace: Namespace) -> Iterator[Namespace]:
        """Namespaces at or below this one that hold a live item, sorted. Large ones are not read whole."""
        prefix, after, last, repeats = _ITEMS + _labels(namespace), b"", None, 0
        while True:
            for item in self._items(prefix, after):
                found = item.seen[0].namespace
                if found == last:
                    repeats += 1
                    if repeats >= _FIRST_PAGE // 2:
                        after = _ITEMS + _labels(found) + b"\1"
                        break
                elif item.current is not None:
                    last, repeats = found, 0
                    yield found
            else:
                return

    def sweep(self, after: bytes) -> tuple[int, bytes]:
        """Delete what is dead in one stretch. Gives how many items expired, and where to go on, if any."""
        expired, garbage, resume = 0, [], b""
        for count, item in enumerate(self._items(_ITEMS, after), 1):
            expired += item.current is None
            garbage += item.garbage()
            if count == _LARGEST_PAGE:
                resume = _ITEMS + item.seen[0].name + b"\xff"
                break
        self._put(_deletions(garbage))
        return expired, resume

    def _stamp(self) -> int:
        """A strictly increasing timestamp, so that items put within one clock tick keep their order."""
        with self._lock:
            self._last_stamp = max(now(), self._last_stamp + 1)
            return self._last_stamp

    def _versions(self, name: bytes) -> _Versions:
        return _Versions.among(record for page in self._pages(_ITEMS + name) for record in page)

    def _items(self, prefix: bytes, after: bytes = b"") -> Iterator[_Versions]:
        records = (record for page in self._pages(prefix, after) for record in page)
        return (_Versions.among(group) for _, group in groupby(records, lambda r: r[0].split(b"\0", 2)[:2]))

    def _pages(self, prefix: bytes, after: bytes = b"") -> Iterator[Page]:
        size = _FIRST_PAGE
        if len(prefix) > MAX_RECORD_KEY:
            return
        while page := self._with_retry(self._backend.scan_records, prefix, after, size):
            yield page
            if len(page) < size:
                return
            after, size = page[-1][0], min(2 * size, _LARGEST_PAGE)

    def _put(self, changes: Mapping[bytes, bytes | None]) -> None:
        if changes and not REPLAYING.get():
            self._with_retry(self._backend.put_records, changes)
