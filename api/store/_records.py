"""Store items in a backend's records. `_versions.py` has their keys.

Records have no compare-and-swap, so nothing here overwrites an item. Each put writes a new
*version* under a key of its own, and deletes the versions it saw; the highest version is the item.
So neither a sweep nor a refresh can undo a put that it did not see, in any process.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import Final

import msgspec
from msgspec import Struct

from foldline.kernel.errors import LogDamaged
from foldline.kernel.log import MAX_RECORD_KEY, REPLAYING, EventStore, Scan, search
from foldline.kernel.values import Stored
from foldline.store._candidates import candidates
from foldline.store._terms import LONGEST_TERM, Lookup, length_of, terms_of
from foldline.store._versions import (
    ENTRIES,
    INDEXED,
    ITEMS,
    READ,
    TIME_BYTES,
    UNINDEXED,
    Version,
    labels_of,
    new_version,
    version_at,
    version_of,
)
from foldline.store.base import Namespace

Page = Sequence[tuple[bytes, bytes]]
Changes = dict[bytes, bytes | None]

_FIRST_PAGE: Final = 16
_LARGEST_PAGE: Final = 256
_LISTED: Final = b"-"


def now() -> int:
    """Microseconds since the epoch, as are all times here."""
    return time.time_ns() // 1000


class Body(Struct, frozen=True, array_like=True, gc=False):
    value: Stored
    fields: list[str] | None
    vectors: list[bytes]


_decode_body: Final = msgspec.msgpack.Decoder(Body).decode


class Entry(Struct, frozen=True, gc=False):
    version: Version
    sealed: bytes  # its body


class Write(Struct, frozen=True, gc=False):
    body: Body
    lifetime: int


def _live(version: Version, records: Mapping[bytes, bytes]) -> Entry | None:
    """`records` holds the version's body."""
    if version.lifetime:
        used = max(version.updated, int.from_bytes(records.get(version.body_key + READ, b"")))
        if used + version.lifetime <= now():
            return None
    return Entry(version, records[version.body_key])


class _Versions(Struct, frozen=True, gc=False):
    """All that the records hold for one item."""

    records: dict[bytes, bytes]
    seen: list[Version]
    current: Entry | None

    def garbage(self) -> list[Version]:
        return [version for version in self.seen if self.current is None or version != self.current.version]


def _versions_among(found: Iterable[tuple[bytes, bytes]]) -> _Versions:
    """From records in the order of their keys."""
    records = dict(found)
    seen = list(map(version_of, records))
    for version in reversed(seen):
        if version.body_key in records:
            return _Versions(records, seen, _live(version, records))
    return _Versions(records, seen, None)


def _index_keys(place: bytes, value: Stored) -> list[bytes]:
    """Empty if the item cannot be indexed."""
    terms = terms_of(value, place.partition(b"\0")[0])
    if terms is None or len(ENTRIES) + LONGEST_TERM + len(place) > MAX_RECORD_KEY:
        return []
    return [INDEXED + place, *[ENTRIES + term + place for term in terms]]


def _place_in(key: bytes) -> bytes:
    rest = key[len(ENTRIES) :]
    return rest[length_of(rest) :] if key.startswith(ENTRIES) else rest


class Records:
    """Every call to the backend can be repeated: writing a version twice writes it once."""

    def __init__(self, event_store: EventStore) -> None:
        self._backend, self._with_retry = event_store.backend, event_store.with_retry
        self._envelope = event_store.envelope
        self._lock = threading.Lock()
        self._last_stamp = 0
        self._is_indexed, self._ask_again_at = False, 0

    def get(self, name: bytes) -> Entry | None:
        return self._versions(name).current

    def body(self, entry: Entry) -> Body:
        try:
            return _decode_body(self._envelope.unseal(entry.sealed))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            namespace, key = entry.version.address
            raise LogDamaged(f"item {key!r} of {namespace} is damaged: put it again, or delete it") from error

    def write(self, writes: Mapping[bytes, Write | None]) -> list[Version]:
        """Puts or deletes the named items, all or none. Gives the versions that they had."""
        replaced: list[Version] = []
        changes: Changes = {}
        for name, write in writes.items():
            item = self._versions(name)
            if seen := item.seen:
                changes |= self._deletions(item, seen)
                replaced += seen
            if write is not None:
                updated = max(self._stamp(), seen[-1].updated + 1 if seen else 0)
                created = item.current.version.created if item.current else updated
                version = new_version(name, updated, os.urandom(4), created, write.lifetime)
                changes[version.body_key] = self._envelope.seal(msgspec.msgpack.encode(write.body))
                changes |= self._listings(version, write.body.value)
        self._put(changes)
        self._drop_older([name for name in writes if writes[name]])
        return replaced

    def refresh(self, versions: Iterable[Version]) -> None:
        """Start the lifetime of these versions again."""
        self._put({version.body_key + READ: now().to_bytes(TIME_BYTES) for version in versions})

    def by_name(self, namespace: Namespace) -> Iterator[Entry]:
        """The live items in and below a namespace, in the order that is cheapest to read."""
        return filter(None, (item.current for item in self._items(ITEMS + labels_of(namespace))))

    def by_age(
        self,
        namespace: Namespace,
        lookups: Sequence[Lookup],
        wanted: int,
        narrow: Callable[[list[bytes]], list[bytes]],
    ) -> Iterator[Entry]:
        """The live items in and below a namespace that the lookups leave: by namespace, then oldest first.

        `wanted` is how many the caller may take. `narrow` may drop places before their bodies are loaded.
        """
        given, size = set(), min(max(wanted, 1), _LARGEST_PAGE)
        for places in map(narrow, candidates(self._scan_keys, labels_of(namespace), lookups, size)):
            while places:
                for entry in self.load([*map(version_at, places[:size])]):
                    if entry is not None and (name := entry.version.name) not in given:
                        given.add(name)
                        yield entry
                places, size = places[size:], min(4 * size, _LARGEST_PAGE)

    def load(self, versions: Sequence[Version]) -> list[Entry | None]:
        """The entries at these versions, or what has replaced them since they were listed."""
        keys = [v.body_key for v in versions] + [v.body_key + READ for v in versions if v.lifetime]
        records = self._get(keys)
        return [_live(v, records) if v.body_key in records else self._successor(v) for v in versions]

    def _successor(self, version: Version) -> Entry | None:
        """An item that was deleted and put again has another place."""
        entry = self.get(version.name)
        return entry if entry and entry.version.created == version.created else None

    def namespaces(self, namespace: Namespace) -> Iterator[Namespace]:
        """Namespaces at or below this one that hold a live item, sorted. Large ones are not read whole."""
        prefix, after, last, repeats = ITEMS + labels_of(namespace), b"", None, 0
        while True:
            for item in self._items(prefix, after):
                found = item.seen[0].address[0]
                if found == last:
                    repeats += 1
                    if repeats >= _FIRST_PAGE // 2:
                        after = ITEMS + labels_of(found) + b"\1"
                        break
                elif item.current is not None:
                    last, repeats = found, 0
                    yield found
            else:
                return

    def sweep(self, after: bytes) -> tuple[int, bytes]:
        """Delete what is dead in one stretch. Gives how many items expired, and where to go on, if any."""
        expired, resume = 0, b""
        garbage: Changes = {}
        for count, item in enumerate(self._items(ITEMS, after), 1):
            expired += item.current is None
            garbage |= self._deletions(item, item.garbage())
            if count == _LARGEST_PAGE:
                resume = ITEMS + item.seen[0].name + b"\xff"
                break
        self._put(garbage)
        return expired, resume

    def restore(self, records: Mapping[bytes, bytes]) -> int:
        """Writes records from an export, and gives their number. Items are listed as this log lists them."""
        changes: Changes = {key: value for key, value in records.items() if not key.startswith(UNINDEXED)}
        count, versions = len(changes), [version_of(key) for key in records if key.startswith(ITEMS)]
        for version in versions:
            if (body := records.get(version.body_key)) is not None:
                changes |= self._listings(version, self._stored_value(version, body))
        self._put(changes)
        self._drop_older([version.name for version in versions])
        return count

    def reindex(self) -> None:
        """Makes the lists and the index again from the bodies. Writers may go on."""
        for page in self._pages(ITEMS):
            right: Changes = {}
            for key, body in page:
                if key == (version := version_of(key)).body_key:
                    listings = self._listings(version, self._stored_value(version, body))
                    right |= dict.fromkeys([UNINDEXED + version.place, INDEXED + version.place]) | listings
            had = self._get(list(right))
            self._put({key: value for key, value in right.items() if had.get(key) != value})
        for prefix in (UNINDEXED, INDEXED, ENTRIES):
            for page in self._pages(prefix):
                bodies = {key: version_at(_place_in(key)).body_key for key, _ in page}
                found = self._get(list(bodies.values()))
                self._put({key: None for key, body_key in bodies.items() if body_key not in found})

    def _listings(self, version: Version, value: Stored) -> Changes:
        """The records by which searches find a version."""
        place = version.place
        if self._keeps_index() and (keys := _index_keys(place, value)):
            return dict.fromkeys(keys, _LISTED)
        return {UNINDEXED + place: _LISTED}

    def _keeps_index(self) -> bool:
        """Not on an encrypted log, where even hashes would show which items have equal values.

        A log of format 1 waits for a rebuild, since processes of 0.2.0 list only unindexed items.
        """
        if not (self._is_indexed or self._envelope.cipher) and now() >= self._ask_again_at:
            self._is_indexed = bool(self._get([search.COMPLETE]))
            self._ask_again_at = now() + search.DECLARATION_LIFE
        return self._is_indexed

    def _deletions(self, item: _Versions, versions: Iterable[Version]) -> Changes:
        keys = []
        for version in versions:
            key, place = version.body_key, version.place
            keys += [key, UNINDEXED + place, key + READ] if version.lifetime else [key, UNINDEXED + place]
            if key in item.records and not self._envelope.cipher:
                keys += _index_keys(place, self._stored_value(version, item.records[key])) or [
                    INDEXED + place
                ]
        return dict.fromkeys(keys)

    def _stored_value(self, version: Version, body: bytes) -> Stored:
        """None if it is damaged."""
        try:
            return self.body(Entry(version, body)).value
        except LogDamaged:
            return None

    def _drop_older(self, names: Sequence[bytes]) -> None:
        """Of two writers that did not see each other, the later one sees both now."""
        for start in range(0, len(names), _FIRST_PAGE):
            part = names[start : start + _FIRST_PAGE]
            pages = self._scan_keys([(ITEMS + name, b"", 2, None) for name in part])
            for name, keys in zip(part, pages, strict=True):
                if len(keys) > 1:
                    item = self._versions(name)
                    self._put(self._deletions(item, item.garbage()))

    def _stamp(self) -> int:
        """A strictly increasing timestamp, so that items put within one clock tick keep their order."""
        with self._lock:
            self._last_stamp = max(now(), self._last_stamp + 1)
            return self._last_stamp

    def _versions(self, name: bytes) -> _Versions:
        return _versions_among(chain.from_iterable(self._pages(ITEMS + name)))

    def _items(self, prefix: bytes, after: bytes = b"") -> Iterator[_Versions]:
        records = chain.from_iterable(self._pages(prefix, after))
        return (_versions_among(group) for _, group in groupby(records, lambda r: r[0].split(b"\0", 2)[:2]))

    def _pages(self, prefix: bytes, after: bytes = b"") -> Iterator[Page]:
        size = _FIRST_PAGE
        if len(prefix) > MAX_RECORD_KEY:
            return
        while page := self._with_retry(self._backend.scan_records, prefix, after, size):
            yield page
            if len(page) < size:
                return
            after, size = page[-1][0], min(2 * size, _LARGEST_PAGE)

    def _get(self, keys: Sequence[bytes]) -> Mapping[bytes, bytes]:
        return self._with_retry(self._backend.get_records, keys) if keys else {}

    def _scan_keys(self, scans: Sequence[Scan]) -> Sequence[Sequence[bytes]]:
        return self._with_retry(self._backend.scan_keys, scans) if scans else []

    def _put(self, changes: Changes) -> None:
        if changes and not REPLAYING.get():
            self._with_retry(self._backend.put_records, changes)
