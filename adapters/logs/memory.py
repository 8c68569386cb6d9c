"""A log that lives and ends with its process."""

import threading
import time
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from foldline.adapters.logs.records import key_range
from foldline.adapters.logs.sorted_keys import SortedKeys
from foldline.adapters.logs.urls import no_log
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.log import (
    NO_LIMIT,
    Append,
    Backend,
    Commit,
    Head,
    Lease,
    Page,
    Refusal,
    Scan,
    Tail,
    Update,
)

_Order = list[tuple[int, str]]  # (time, thread id), sorted


def open_url(url: str, *, create: bool) -> Backend:
    if url.partition(":")[2].strip("/"):
        raise InvalidArgument("a log in memory has no name or options: write 'memory:'")
    if not create:
        raise no_log(url)
    return MemoryBackend()


class _Orders:
    """The heads in each order that queries ask for.

    Appends only note which heads changed, and the next query files them. A program that never
    lists threads pays nothing for it.
    """

    def __init__(self) -> None:
        self.unfiled: dict[str, Head] = {}
        self.by_status: defaultdict[tuple[str, str | None], _Order] = defaultdict(list)
        self.by_wake: defaultdict[str, _Order] = defaultdict(list)
        self._filed: dict[str, Head] = {}

    def catch_up(self) -> None:
        for thread_id, head in self.unfiled.items():
            if (before := self._filed.get(thread_id)) is not None:
                for order, entry in self._places(before):
                    del order[bisect_left(order, entry)]
            for order, entry in self._places(head):
                insort(order, entry)
            self._filed[thread_id] = head
        self.unfiled.clear()

    def _places(self, head: Head) -> Iterator[tuple[_Order, tuple[int, str]]]:
        entry = (head.since, head.thread_id)
        yield self.by_status[head.status, None], entry
        yield self.by_status[head.status, head.graph], entry
        if head.wake_at is not None:
            yield self.by_wake[head.graph], (head.wake_at, head.thread_id)


class MemoryBackend(Backend):
    blocking = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._feed: list[Commit | None] = []  # a commit's cursor is its index + 1; None was erased
        self._streams: defaultdict[str, list[int]] = defaultdict(list)  # indexes into the feed
        self._heads: dict[str, Head] = {}
        self._orders = _Orders()
        self._snapshots: dict[str, tuple[int, bytes]] = {}
        self._labelled: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._labels: defaultdict[str, set[str]] = defaultdict(set)
        self._claims: dict[str, str] = {}
        self._leases: dict[str, int] = {}
        self._records: dict[bytes, bytes] = {}
        self._record_keys = SortedKeys()
        self._woken = threading.Event()

    def append(self, batch: Sequence[Append]) -> list[Refusal | None]:
        refusals = []
        with self._lock:
            for append in batch:
                refusals.append(self._append(append))
        return refusals

    def _append(self, append: Append) -> Refusal | None:
        head = append.head
        thread_id = head.thread_id
        before = self._heads.get(thread_id)
        if before is None:
            if append.expected:
                return Refusal.MOVED
        elif append.expected != before.position or append.expected_hash not in (before.hash, None):
            return Refusal.MOVED
        if (append.claims or append.releases) and not self._claim(thread_id, append):
            return Refusal.CLAIMED
        if append.erase:
            self._erase(thread_id)
        self._heads[thread_id] = head
        if append.body is not None:
            self._streams[thread_id].append(len(self._feed))
            self._feed.append(Commit(thread_id, head.position, head.hash, append.body))
        if append.reindex or before is None:
            self._orders.unfiled[thread_id] = head
            if head.wake_at is not None and not self._woken.is_set():
                self._woken.set()
        for label in append.labels:
            self._labelled[label][thread_id] = None
            self._labels[thread_id].add(label)
        if append.snapshot is not None:
            self._snapshots[thread_id] = (head.position, append.snapshot)
        if append.records:
            self._write_records(append.records)
        return None

    def _claim(self, thread_id: str, append: Append) -> bool:
        claims = self._claims
        if any(claims.get(claim, thread_id) != thread_id for claim in append.claims):
            return False
        claims.update(dict.fromkeys(append.claims, thread_id))
        for claim in append.releases:
            if claims.get(claim) == thread_id:
                del claims[claim]
        return True

    def _erase(self, thread_id: str) -> None:
        for index in self._streams.pop(thread_id, ()):
            self._feed[index] = None
        self._snapshots.pop(thread_id, None)
        for label in self._labels.pop(thread_id, ()):
            del self._labelled[label][thread_id]
            if not self._labelled[label]:
                del self._labelled[label]

    def tail(self, thread_id: str) -> Tail:
        with self._lock:
            position, snapshot = self._snapshots.get(thread_id, (0, None))
            return Tail(snapshot, self._read(thread_id, position, len(self._feed)))

    def read(self, thread_id: str, after: int, limit: int) -> Sequence[Commit]:
        with self._lock:
            return self._read(thread_id, after, limit)

    def _read(self, thread_id: str, after: int, limit: int) -> list[Commit]:
        stream = self._streams.get(thread_id)
        if not stream:
            return []
        start = bisect_right(stream, after, key=lambda index: self._commit(index).position) if after else 0
        return list(map(self._commit, stream[start : start + limit]))

    def _commit(self, index: int) -> Commit:
        commit = self._feed[index]
        assert commit is not None, "an erasure removes the stream together with its commits"
        return commit

    def feed(self, after: int, limit: int) -> Sequence[tuple[int, Commit]]:
        with self._lock:
            feed = self._feed
            kept = ((i + 1, commit) for i in range(after, len(feed)) if (commit := feed[i]) is not None)
            return list(islice(kept, limit))

    def feed_end(self) -> int:
        return len(self._feed)

    def head(self, thread_id: str) -> Head | None:
        with self._lock:
            return self._heads.get(thread_id)

    def heads(
        self,
        status: str,
        *,
        graph: str | None = None,
        before: int | None = None,
        after: Head | None = None,
        newest_first: bool = False,
        limit: int,
    ) -> Sequence[Head]:
        with self._lock:
            self._orders.catch_up()
            order = self._orders.by_status.get((status, graph), [])
            start, end = 0, len(order) if before is None else bisect_left(order, (before, ""))
            if newest_first:
                if after is not None:
                    end = min(end, bisect_left(order, (after.since, after.thread_id)))
                page = order[max(0, end - limit) : end][::-1]
            else:
                if after is not None:
                    start = bisect_right(order, (after.since, after.thread_id))
                page = order[start : min(end, start + limit)]
            return [self._heads[thread_id] for _, thread_id in page]

    def due(self, graph: str, until: int, limit: int) -> Sequence[Head]:
        with self._lock:
            self._orders.catch_up()
            earliest = self._orders.by_wake.get(graph, [])[:limit]
            return [self._heads[thread_id] for wake_at, thread_id in earliest if wake_at <= until]

    def counts(self) -> Mapping[str, int]:
        with self._lock:
            self._orders.catch_up()
            orders = self._orders.by_status.items()
            return {status: len(order) for (status, graph), order in orders if graph is None and order}

    def labelled(self, label: str) -> Sequence[str]:
        with self._lock:
            return list(self._labelled.get(label, ()))

    def claimant(self, claim: str) -> str | None:
        with self._lock:
            return self._claims.get(claim)

    def drop_snapshot(self, thread_id: str) -> None:
        with self._lock:
            self._snapshots.pop(thread_id, None)

    def beat(self, owner: str, seconds: float) -> None:
        if seconds:
            self._leases[owner] = time.time_ns() // 1000 + round(seconds * 1e6)
        else:
            self._leases.pop(owner, None)

    def lease(self, owner: str) -> Lease | None:
        expires_at = self._leases.get(owner)
        return None if expires_at is None else Lease(expires_at, time.time_ns() // 1000)

    def listen(self, seconds: float) -> None:
        if self._woken.wait(seconds):
            self._woken.clear()

    def put_records(self, records: Mapping[bytes, bytes | None]) -> None:
        with self._lock:
            self._write_records(records)

    def update_records(self, prefix: bytes, update: Update, likely: Page) -> Page:
        low, high = key_range(prefix, b"", None)
        with self._lock:
            self._write_records(update(self._page(NO_LIMIT, low, high)))
            return self._page(NO_LIMIT, low, high)

    def _write_records(self, records: Mapping[bytes, bytes | None]) -> None:
        stored, keys = self._records, self._record_keys
        for key, value in records.items():
            if value is not None:
                if key not in stored:
                    keys.add(key)
                stored[key] = value
            elif stored.pop(key, None) is not None:
                keys.remove(key)

    def get_records(self, keys: Sequence[bytes]) -> Mapping[bytes, bytes]:
        with self._lock:
            return {key: self._records[key] for key in keys if key in self._records}

    def scan_records(self, prefix: bytes, after: bytes, limit: int, before: bytes | None = None) -> Page:
        low, high = key_range(prefix, after, before)
        with self._lock:
            return self._page(limit, low, high)

    def _page(self, limit: int, low: bytes, high: bytes) -> Page:
        page = []  # most have one record, for which a loop is quicker than a comprehension
        for key in self._record_keys.first(limit, low, high):
            page.append((key, self._records[key]))
        return page

    def scan_keys(self, scans: Sequence[Scan]) -> Sequence[Sequence[bytes]]:
        with self._lock:
            first = self._record_keys.first
            return [first(limit, *key_range(prefix, after, before)) for prefix, after, limit, before in scans]

    def count_records(self, prefix: bytes, after: bytes = b"", before: bytes | None = None) -> int:
        with self._lock:
            return self._record_keys.count(*key_range(prefix, after, before))

    def sizes(self) -> Mapping[str, int]:
        with self._lock:
            return {
                "commits": sum(len(commit.body) + len(commit.hash) for commit in self._feed if commit),
                "snapshots": sum(len(snapshot) for _, snapshot in self._snapshots.values()),
                "indexes": sum(map(len, [*self._heads, *self._labelled, *self._claims])),
                "records": sum(len(key) + len(value) for key, value in self._records.items()),
            }

    def close(self) -> None:
        self._woken.set()
