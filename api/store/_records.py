"""Store items in a backend's records. `_versions.py` has their keys.

Records have no atomic compare-and-swap, so nothing here overwrites an item. Each put writes a new
*version* under a key of its own, and deletes the versions it saw; the highest version is the item.
So neither a sweep nor a refresh can undo a put that it did not see, in any process.
"""

import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any, Final

import msgspec
from msgspec import Struct

from foldline.kernel.errors import LogDamaged
from foldline.kernel.log import MAX_RECORD_KEY, NO_LIMIT, REPLAYING, EventStore, Page, Scan
from foldline.kernel.log import search as search_index
from foldline.kernel.values import Stored
from foldline.store._candidates import candidates
from foldline.store._requests import Delete, Put, Search
from foldline.store._terms import LONGEST_TERM, end_of_term, terms_of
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

Changes = dict[bytes, bytes | None]

_FIRST_PAGE: Final = 16
_LARGEST_PAGE: Final = 256
_SCANS: Final = 200  # in one call of `scan_keys`
_LISTED: Final = b"-"
_MAX_REMEMBERED: Final = 8 * 2**20  # bytes
_RECORD_OVERHEAD: Final = 400
_MAX_VALUES: Final = 100_000


def now() -> int:
    """Microseconds since the epoch, as are all times here."""
    return time.time_ns() // 1000


class Body(Struct, frozen=True, array_like=True, gc=False):
    value: Stored
    fields: list[str] | None
    vectors: list[bytes]


_encode: Final = msgspec.msgpack.Encoder().encode
_decode_body: Final = msgspec.msgpack.Decoder(Body).decode


class Entry(Struct, frozen=True, gc=False):
    version: Version
    sealed: bytes  # its body


def _live(version: Version, sealed: bytes, read_at: bytes | None) -> Entry | None:
    if version.lifetime and max(version.updated, int.from_bytes(read_at or b"")) + version.lifetime <= now():
        return None
    return Entry(version, sealed)


def _current(records: Page) -> Entry | None:
    """The item that these are all the records of."""
    later_key = later = None
    for key, data in reversed(records):
        if key == (version := version_of(key)).body_key:
            return _live(version, data, later if later_key == key + READ else None)
        later_key, later = key, data
    return None


def _garbage(records: Page, current: Entry | None) -> Page:
    """Those of an item's records that do not belong to its current version."""
    if current is None:
        return records
    return [record for record in records if not record[0].startswith(current.version.body_key)]


def _index_keys(version: Version, value: Stored) -> list[bytes]:
    """Empty if the item cannot be indexed."""
    place = version.short_place
    terms = terms_of(value, place[: place.index(0)])
    if terms is None or len(ENTRIES) + LONGEST_TERM + len(place) > MAX_RECORD_KEY:
        return []
    keys = [INDEXED + place]
    for term in terms:
        keys.append(ENTRIES + term + place)
    return keys


def _place_in(key: bytes) -> bytes:
    return key[end_of_term(key, len(ENTRIES)) if key.startswith(ENTRIES) else len(INDEXED) :]


class Records:
    """Every call to the backend can be repeated: a put whose reply was lost replaces its own version."""

    def __init__(self, event_store: EventStore) -> None:
        self._backend, self._with_retry = event_store.backend, event_store.with_retry
        self._envelope = event_store.envelope
        self._lock = threading.Lock()
        self._last_stamp = 0
        self._is_indexed, self._ask_again_at = False, 0
        self._remembered: dict[bytes, Page] = {}  # by name: what a server is likely to have
        self._remembered_bytes = 0
        self._values: dict[bytes, Any] = {}  # by place, in both its forms

    def get(self, name: bytes) -> Entry | None:
        records = self._records_of(name)
        if self._backend.blocking:
            self._remember(name, records)
        return _current(records)

    def body(self, entry: Entry) -> Body:
        try:
            return _decode_body(self._envelope.unseal(entry.sealed))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            namespace, key = entry.version.address
            raise LogDamaged(f"item {key!r} of {namespace} is damaged: put it again, or delete it") from error

    def write(self, writes: Mapping[bytes, Put | Delete]) -> None:
        """Puts or deletes the named items, all or none."""
        if REPLAYING.get():
            return
        self._check_for_index()
        if len(writes) == 1:
            ((name, write),) = writes.items()
            update, likely = partial(self._changes, write), self._remembered.get(name, ())
            written: Mapping[bytes, Page] = {
                name: self._with_retry(self._backend.update_records, ITEMS + name, update, likely)
            }
        else:
            changes: Changes = {}
            for name, records in self._read(list(writes), {}).items():
                changes |= self._changes(writes[name], records)
            self._put(changes)
            written = self._read(list(writes), changes)
        self._drop_older(written)

    def _changes(self, write: Put | Delete, records: Page) -> Changes:
        """What replaces an item's records. It does not call the backend."""
        changes = self._deletions(records)
        if isinstance(write, Put):
            created = updated = self._stamp()
            if records:
                updated = max(updated, version_of(records[-1][0]).updated + 1)
                created = entry.version.created if (entry := _current(records)) else updated
            version = new_version(write.name, updated, os.urandom(4), created, write.lifetime)
            changes[version.body_key] = self._envelope.seal(
                _encode(Body(write.value, write.fields, write.vectors))
            )
            changes |= self._listings(version, write.value)
        return changes

    def refresh(self, versions: Iterable[Version]) -> None:
        """Start the lifetime of these versions again."""
        self._put({version.body_key + READ: now().to_bytes(TIME_BYTES) for version in versions})

    def by_name(self, namespace: Namespace) -> Iterator[Entry]:
        """The live items in and below a namespace, in the order that is cheapest to read."""
        return filter(None, map(_current, self._items(ITEMS + labels_of(namespace))))

    def by_age(self, search: Search, wanted: int) -> Iterator[Entry]:
        """The live items that may pass the search's filter: by namespace, then oldest first.

        `wanted` is how many the caller may take.
        """
        given, size = set(), min(max(wanted, 1), _LARGEST_PAGE)
        test, known = search.test, self._values
        for places in candidates(self._scan_keys, labels_of(search.namespace), search.lookups, size):
            if test and known:
                places = [place for place in places if (value := known.get(place)) is None or test(value)]
            while places:
                for entry in self.load([*map(version_at, places[:size])]):
                    if entry is not None and (name := entry.version.name) not in given:
                        given.add(name)
                        yield entry
                places, size = places[size:], min(4 * size, _LARGEST_PAGE)

    def keep_value(self, version: Version, value: Any) -> None:
        """For one that failed a filter. A version never changes, so a store in memory decodes it once."""
        if not self._backend.blocking:
            if len(self._values) >= _MAX_VALUES:
                self._values.clear()
            self._values[version.place] = self._values[version.short_place] = value

    def load(self, versions: Sequence[Version]) -> list[Entry | None]:
        """The entries at these versions, or what has replaced them since they were listed."""
        keys = [v.body_key for v in versions] + [v.body_key + READ for v in versions if v.lifetime]
        records = self._get(keys)
        return [
            _live(v, records[key], records.get(key + READ))
            if (key := v.body_key) in records
            else self._successor(v)
            for v in versions
        ]

    def _successor(self, version: Version) -> Entry | None:
        """An item that was deleted and put again has another place."""
        entry = self.get(version.name)
        return entry if entry and entry.version.created == version.created else None

    def namespaces(self, namespace: Namespace) -> Iterator[Namespace]:
        """Namespaces at or below this one that hold a live item, sorted. Large ones are not read whole."""
        prefix, after, last, repeats = ITEMS + labels_of(namespace), b"", None, 0
        while True:
            for item in self._items(prefix, after):
                found = version_of(item[0][0]).address[0]
                if found == last:
                    repeats += 1
                    if repeats >= _FIRST_PAGE // 2:
                        after = ITEMS + labels_of(found) + b"\1"
                        break
                elif _current(item) is not None:
                    last, repeats = found, 0
                    yield found
            else:
                return

    def sweep(self, after: bytes) -> tuple[int, bytes]:
        """Delete what is dead in one stretch. Gives how many items expired, and where to go on, if any."""
        expired, resume = 0, b""
        garbage: Changes = {}
        for count, item in enumerate(self._items(ITEMS, after), 1):
            current = _current(item)
            expired += current is None
            garbage |= self._deletions(_garbage(item, current))
            if count == _LARGEST_PAGE:
                resume = ITEMS + version_of(item[0][0]).name + b"\xff"
                break
        self._put(garbage)
        return expired, resume

    def restore(self, records: Mapping[bytes, bytes]) -> int:
        """Writes records from an export, and gives their number. Items are listed as this log lists them."""
        changes: Changes = {key: value for key, value in records.items() if not key.startswith(UNINDEXED)}
        count, versions = len(changes), [version_of(key) for key in records if key.startswith(ITEMS)]
        self._check_for_index()
        for version in versions:
            if (body := records.get(version.body_key)) is not None:
                changes |= self._listings(version, self._stored_value(version, body))
        self._put(changes)
        self._drop_older(self._read([version.name for version in versions], changes))
        return count

    def reindex(self) -> None:
        """Makes the lists and the index again from the bodies. Writers may go on."""
        self._check_for_index()
        for page in self._pages(ITEMS):
            right: Changes = {}
            for key, body in page:
                if key == (version := version_of(key)).body_key:
                    listings = self._listings(version, self._stored_value(version, body))
                    right |= dict.fromkeys([UNINDEXED + version.place, INDEXED + version.short_place])
                    right |= listings
            had = self._get(list(right))
            self._put({key: value for key, value in right.items() if had.get(key) != value})
        for prefix in (UNINDEXED, INDEXED, ENTRIES):
            for page in self._pages(prefix):
                bodies = {key: version_at(_place_in(key)).body_key for key, _ in page}
                found = self._get(list(bodies.values()))
                self._put({key: None for key, body_key in bodies.items() if body_key not in found})

    def _listings(self, version: Version, value: Stored) -> Changes:
        """The records by which searches find a version."""
        if self._is_indexed and (keys := _index_keys(version, value)):
            return dict.fromkeys(keys, _LISTED)
        return {UNINDEXED + version.place: _LISTED}

    def _check_for_index(self) -> None:
        """An encrypted log has no index, since even hashes would show which items have equal values.

        A log of format 1 waits for a rebuild, since processes of 0.2.0 list only unindexed items.
        """
        if not (self._is_indexed or self._envelope.cipher) and now() >= self._ask_again_at:
            self._is_indexed = bool(self._get([search_index.COMPLETE]))
            self._ask_again_at = now() + search_index.DECLARATION_LIFE

    def _deletions(self, records: Page) -> Changes:
        """Of these records, and of those that list the versions among them."""
        keys: list[bytes] = []
        for key, data in records:
            version = version_of(key)
            keys += (key, UNINDEXED + version.place)
            if self._values:
                self._values.pop(version.place, None)
                self._values.pop(version.short_place, None)
            if version.lifetime:
                keys.append(version.body_key + READ)
            if key == version.body_key and not self._envelope.cipher:
                keys += _index_keys(version, self._stored_value(version, data)) or [
                    INDEXED + version.short_place
                ]
        return dict.fromkeys(keys)

    def _stored_value(self, version: Version, body: bytes) -> Stored:
        """None if it is damaged."""
        try:
            return self.body(Entry(version, body)).value
        except LogDamaged:
            return None

    def _drop_older(self, written: Mapping[bytes, Page]) -> None:
        """Given items' records after a write. Of two writers that did not see each other, one sees both."""
        for name, records in written.items():
            if len(records) > 1:
                self._put(self._deletions(_garbage(records, _current(records))))
            elif self._backend.blocking:
                self._remember(name, records)

    def _remember(self, name: bytes, records: Page) -> None:
        """So that a put of an item that this process has lately seen takes one round trip."""
        if records == self._remembered.get(name, []):
            return
        self._remembered[name] = records
        for key, data in records:
            self._remembered_bytes += 2 * len(key) + len(data) + _RECORD_OVERHEAD
        if self._remembered_bytes > _MAX_REMEMBERED:
            self._remembered, self._remembered_bytes = {}, 0

    def _stamp(self) -> int:
        """A strictly increasing timestamp, so that items put within one clock tick keep their order."""
        with self._lock:
            self._last_stamp = max(now(), self._last_stamp + 1)
            return self._last_stamp

    def _records_of(self, name: bytes) -> Page:
        return self._with_retry(self._backend.scan_records, ITEMS + name, b"", NO_LIMIT)

    def _read(self, names: Sequence[bytes], known: Changes) -> dict[bytes, Page]:
        """The records of many items in few round trips. The bodies in `known` are not asked for."""
        found: dict[bytes, Page] = {}
        for start in range(0, len(names), _SCANS):
            part = names[start : start + _SCANS]
            pages = self._scan_keys([(ITEMS + name, b"", NO_LIMIT, None) for name in part])
            bodies = {key: body for key in chain(*pages) if (body := known.get(key))}
            bodies |= self._get([key for key in chain(*pages) if key not in bodies])
            for name, keys in zip(part, pages, strict=True):
                records = [(key, bodies[key]) for key in keys if key in bodies]
                found[name] = records if len(records) == len(keys) else self._records_of(name)
        return found

    def _items(self, prefix: bytes, after: bytes = b"") -> Iterator[Page]:
        records = chain.from_iterable(self._pages(prefix, after))
        return (list(group) for _, group in groupby(records, lambda r: r[0].split(b"\0", 2)[:2]))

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
