"""The log on Redis or Valkey.

Indexes are sorted sets in which every score is 0, so that they sort by member: a time, as 16
hexadecimal digits, and then the thread's id.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from foldline.adapters.logs.migration import Migratable
from foldline.adapters.logs.records import key_range
from foldline.adapters.logs.redis import scripts
from foldline.adapters.logs.redis.server import Argument, Server
from foldline.adapters.logs.urls import no_log, require_known_format
from foldline.kernel.errors import LogDamaged, LogError
from foldline.kernel.log import FORMAT, Append, Backend, Commit, Head, Lease, Refusal, Scan, Tail

_OUTCOMES = (None, Refusal.MOVED, Refusal.CLAIMED)
_ROUND_TRIP_BYTES = 16 * 2**20
_HASH = 32


def open_url(url: str, *, create: bool) -> Backend:
    server = Server(url)
    try:
        key = f"{server.prefix}format"
        if (found := server.call("GET", key)) is None:
            if not create:
                raise no_log(url)
            server.call("SETNX", key, FORMAT)
        elif not found.isdigit():
            raise LogError(f"{server.name} holds other data under this prefix: choose another with ?prefix=")
        else:
            require_known_format(int(found), url)
    except BaseException:
        server.close()
        raise
    return RedisBackend(server, int(found or FORMAT))


class RedisBackend(Migratable):
    def __init__(self, server: Server, format: int) -> None:
        self.format = format
        self._server = server
        self._prefix = server.prefix
        self._last_wake: Argument = "0"

    def migrate(self) -> float:
        key = f"{self._prefix}format"
        if int(self._server.call("GET", key)) >= FORMAT:
            return 0
        leases = (self.lease(owner.decode()) for owners in self._names("lease:") for owner in owners)
        if (micros := max((lease.expires_at - lease.now for lease in leases if lease), default=0)) > 0:
            return micros / 1e6
        for thread_ids in self._names("head:"):
            self._server.run(scripts.MIGRATE_HEADS, *thread_ids)
        self._server.call("SET", key, FORMAT)
        return 0

    def _names(self, kind: str) -> Iterator[list[bytes]]:
        """Pages of what follows `kind` in the log's keys."""
        start, cursor = f"{self._prefix}{kind}".encode(), None
        while cursor != 0:
            cursor, keys = self._server.call("SCAN", cursor or 0, "MATCH", start + b"*", "COUNT", 5000)
            if keys:
                yield [key.removeprefix(start) for key in keys]

    def append(self, batch: Sequence[Append]) -> list[Refusal | None]:
        requests = list(_requests(batch))
        for request in requests:
            self._server.check_size(request)
        return [
            _OUTCOMES[code] for request in requests for code in self._server.run(scripts.APPEND, *request)
        ]

    def tail(self, thread_id: str) -> Tail:
        snapshot, rows = self._server.run(scripts.TAIL, thread_id)
        return Tail(snapshot, [_commit(thread_id, *row) for row in rows])

    def read(self, thread_id: str, after: int, limit: int) -> Sequence[Commit]:
        return [_commit(thread_id, *row) for row in self._server.run(scripts.READ, thread_id, after, limit)]

    def feed(self, after: int, limit: int) -> Sequence[tuple[int, Commit]]:
        return [
            (int(cursor), _commit(thread_id.decode(), int(position), stored))
            for cursor, thread_id, position, stored in self._server.run(scripts.FEED, after, limit)
        ]

    def feed_end(self) -> int:
        return int(self._server.call("GET", f"{self._prefix}cursor") or 0)

    def head(self, thread_id: str) -> Head | None:
        row = self._server.run(scripts.HEAD, thread_id)
        return None if row[1] is None else _head(row)

    def heads_of(self, thread_ids: Sequence[str]) -> Sequence[Head]:
        rows = self._server.run(scripts.HEADS_OF, len(thread_ids), *thread_ids)
        return [_head(row) for row in rows if row[1] is not None]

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
        index = f"status:{status}" if graph is None else f"status:{status}:{graph}"
        low, high = "(", "(g" if before is None else f"({_sortable(before)}"
        mark = None if after is None else f"({_sortable(after.since)}{after.thread_id}"
        if newest_first:
            return self._heads("ZREVRANGEBYLEX", index, min(high, mark or high), low, limit)
        return self._heads("ZRANGEBYLEX", index, mark or low, high, limit)

    def due(self, graph: str, until: int, limit: int) -> Sequence[Head]:
        return self._heads(
            "ZRANGEBYLEX", f"due:{graph}", "-", f"[{_sortable(until)}".encode() + b"\xff", limit
        )

    def _heads(self, *query: Argument) -> list[Head]:
        return [_head(row) for row in self._server.run(scripts.HEADS, *query)]

    def counts(self) -> Mapping[str, int]:
        return {status: count for status, count in self._tallies("counts").items() if count}

    def labelled(self, label: str) -> Sequence[str]:
        return sorted(
            found.decode() for found in self._server.call("SMEMBERS", f"{self._prefix}labelled:{label}")
        )

    def claimant(self, claim: str) -> str | None:
        found = self._server.call("HGET", f"{self._prefix}claims", claim)
        return None if found is None else str(found, "utf-8")

    def drop_snapshot(self, thread_id: str) -> None:
        self._server.run(scripts.DROP_SNAPSHOT, thread_id)

    def beat(self, owner: str, seconds: float) -> None:
        if seconds:
            self._server.run(scripts.BEAT, owner, int(seconds * 1e6))
        else:
            self._server.call("DEL", f"{self._prefix}lease:{owner}")

    def lease(self, owner: str) -> Lease | None:
        expires_at, seconds, micros = self._server.run(scripts.LEASE, owner)
        return None if expires_at is None else Lease(int(expires_at), int(seconds) * 10**6 + int(micros))

    def listen(self, seconds: float) -> None:
        milliseconds = max(1, int(min(seconds, self._server.longest_wait) * 1000))  # 0 would wait for ever
        key = f"{self._prefix}wakes"
        for _, entries in self._server.call("XREAD", "BLOCK", milliseconds, "STREAMS", key, self._last_wake):
            self._last_wake = entries[-1][0]

    def put_records(self, records: Mapping[bytes, bytes | None]) -> None:
        request = _record_lists(records)
        self._server.check_size(request)
        self._server.run(scripts.PUT_RECORDS, *request)

    def get_records(self, keys: Sequence[bytes]) -> Mapping[bytes, bytes]:
        values = self._server.call("HMGET", f"{self._prefix}records", *keys) if keys else []
        return {key: value for key, value in zip(keys, values, strict=True) if value is not None}

    def scan_records(
        self, prefix: bytes, after: bytes, limit: int, before: bytes | None = None
    ) -> Sequence[tuple[bytes, bytes]]:
        low, high = key_range(prefix, after, before)
        found = self._server.run(scripts.SCAN_RECORDS, b"[" + low, b"(" + high, limit)
        return [(key, value) for key, value in found]

    def scan_keys(self, scans: Sequence[Scan]) -> Sequence[Sequence[bytes]]:
        bounds: list[Argument] = []
        for prefix, after, limit, before in scans:
            low, high = key_range(prefix, after, before)
            bounds += (b"[" + low, b"(" + high, limit)
        return list(self._server.run(scripts.SCAN_KEYS, len(scans), *bounds))

    def count_records(self, prefix: bytes, after: bytes = b"", before: bytes | None = None) -> int:
        low, high = key_range(prefix, after, before)
        return int(self._server.call("ZLEXCOUNT", f"{self._prefix}record_keys", b"[" + low, b"(" + high))

    def sizes(self) -> Mapping[str, int]:
        shared = ["feed", "claims", *(f"status:{status}" for status in self.counts())]
        indexes = sum(self._server.call("MEMORY USAGE", self._prefix + key) or 0 for key in shared)
        return {"commits": 0, "snapshots": 0, "indexes": indexes, "records": 0} | self._tallies("sizes")

    def _tallies(self, key: str) -> dict[str, int]:
        return {name.decode(): int(n) for name, n in self._server.call("HGETALL", self._prefix + key).items()}

    def close(self) -> None:
        self._server.close()


def _requests(batch: Sequence[Append]) -> Iterator[list[Argument]]:
    """The batch as arguments of the APPEND script: one list, unless its bodies are large."""
    request: list[Argument] = []
    size = 0
    for append in batch:
        added = len(append.body or b"") + len(append.snapshot or b"")
        if request and size + added > _ROUND_TRIP_BYTES:
            yield request
            request, size = [], 0
        request += _arguments(append)
        size += added
    if request:
        yield request


def _arguments(append: Append) -> list[Argument]:
    head = append.head
    flags = "e" if append.erase else ""
    parts: list[Argument] = []
    if append.body is not None:
        flags += "c"
        parts.append(head.hash + append.body)
    if append.snapshot is not None:
        flags += "s"
        parts.append(append.snapshot)
    if append.reindex or not append.expected:
        flags += "i"
        owner = "" if head.owner is None else f"={head.owner}"
        wake_at = "" if head.wake_at is None else _sortable(head.wake_at)
        parts += 5, head.status, head.graph, _sortable(head.since), owner, wake_at
    if append.labels or append.claims or append.releases:
        flags += "n"
        for names in (append.labels, append.claims, append.releases):
            parts += len(names), *names
    if append.records:
        flags += "r"
        parts += _record_lists(append.records)
    fence = (append.expected, append.expected_hash or b"")
    return [head.thread_id, *fence, head.position, head.hash, flags, *parts]


def _record_lists(records: Mapping[bytes, bytes | None]) -> list[Argument]:
    written = [part for key, value in records.items() if value is not None for part in (key, value)]
    deleted = [key for key, value in records.items() if value is None]
    return [len(written), *written, len(deleted), *deleted]


def _sortable(micros: int) -> str:
    return f"{micros + 2**63:016x}"


def _micros(sortable: bytes) -> int:
    return int(sortable, 16) - 2**63


def _commit(thread_id: str, position: int, stored: bytes | None) -> Commit:
    if stored is None:
        raise LogDamaged(f"commit {position} of thread {thread_id} is missing from Redis")
    return Commit(thread_id, position, stored[:_HASH], stored[_HASH:])


def _head(row: list[Any]) -> Head:
    thread_id, position, digest, status, graph, since, owner, wake_at = row
    return Head(
        thread_id.decode(),
        int(position.removeprefix(b"@")),
        digest,
        status.decode(),
        graph.decode(),
        _micros(since),
        owner[1:].decode() if owner else None,
        _micros(wake_at) if wake_at else None,
    )
