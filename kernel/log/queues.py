"""The index of queued runs: one record for each, written with the thread's own commits.

A record's key is made of fixed-width parts, so that a reader seeks past any number of runs at once:

    graph, version, shape, queue | priority | key | time, thread
    `------- a group ----------'
    `------------ a level ------------------'
    `-------------- a line -----------------------'

Runs that a worker has left to newer code are in the queue named "", unless they have one of their own.
"""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256

from msgspec import Struct, msgpack

from foldline.kernel.log.commits import Envelope
from foldline.kernel.log.port import Backend
from foldline.kernel.model.events import QueueAssigned
from foldline.kernel.model.ids import SYSTEM, hashed
from foldline.kernel.model.quotas import Quota
from foldline.kernel.model.thread import Thread

QUEUED = b"q"
GRAPH, GROUP, LEVEL, LINE = 9, 29, 33, 41
"""The lengths of the prefixes."""

OVERRIDES = f"{SYSTEM}queues"
"""The thread whose notes hold, by a queue's name, the limits that an operator has set."""

_PAGE = 32
_BEYOND = b"\xff" * 64  # after a prefix, it follows all keys that have the prefix
_NO_QUEUE = QueueAssigned("")
Row = tuple[bytes, bytes]


class Entry(Struct, frozen=True, array_like=True, gc=False):
    thread_id: str
    position: int
    hash: bytes
    owner: str | None  # a dead one
    graph: str
    version: int | None
    shape: str
    shape_at: int
    queue: str
    quota: Quota
    queued_at: int


_decode = msgpack.Decoder(Entry).decode


def _digest(text: str, size: int) -> bytes:
    return sha256(text.encode()).digest()[:size]


def graph_prefix(graph: str) -> bytes:
    return QUEUED + _digest(graph, 8)


def key_in_queue(thread: Thread) -> bytes | None:
    if thread.queued_at is None:
        return None
    queue = thread.queue or _NO_QUEUE
    line = _line(thread.graph, f"{thread.version} {thread.shape}", queue.queue, queue.priority, queue.key)
    at = thread.assigned_at if thread.queue else thread.queued_at
    return line + at.to_bytes(8) + _digest(thread.id, 16)


@lru_cache(maxsize=256)
def _line(graph: str, code: str, queue: str, priority: int, key: str | None) -> bytes:
    group = graph_prefix(graph) + _digest(code, 12) + _digest(queue, 8)
    return group + (2**31 - 1 - priority).to_bytes(4) + _digest(key or "", 8)


def entry_of(thread: Thread) -> Entry:
    assert thread.queued_at is not None
    queue, code = thread.queue or _NO_QUEUE, (thread.graph, thread.version, thread.shape, thread.shape_at)
    head = thread.id, thread.position, thread.hash, thread.owner
    return Entry(*head, *code, queue.queue, queue.quota, thread.queued_at)


def queue_records(thread: Thread, envelope: Envelope, before: bytes | None) -> dict[bytes, bytes | None]:
    """What changes in the index, if the thread had this key before."""
    records: dict[bytes, bytes | None] = {} if before is None else {before: None}
    if key := key_in_queue(thread):
        records[key] = envelope.seal(msgpack.encode(entry_of(thread)))
    return records


def read_entry(envelope: Envelope, value: bytes) -> Entry:
    return _decode(envelope.unseal(value))


def left_mark(group: bytes) -> str:
    """Names the lease that a worker takes when it passes over a group, and that one which serves it ends."""
    return f"left-{hashed(group.hex())}"


class Pages:
    """One look at the index under a prefix. No range is read twice."""

    def __init__(self, backend: Backend, prefix: bytes) -> None:
        self._backend, self._prefix = backend, prefix
        self._read: list[tuple[bytes, bytes, dict[bytes, bytes]]] = []  # the bounds of a range, and its rows

    def rows(self, prefix: bytes, after: bytes = b"") -> Iterator[Row]:
        after = max(after, prefix)
        while after.startswith(prefix):
            end, rows = self._page(after)
            yield from (row for row in [*rows.items()] if row[0] > after and row[0].startswith(prefix))
            after = end

    def distinct(self, prefix: bytes, size: int, after: bytes = b"") -> Iterator[Row]:
        """Each longer prefix of this size that follows `after`, with the value of its first row."""
        while row := next(self.rows(prefix, after and after + _BEYOND), None):
            after = row[0][:size]
            yield after, row[1]
            self._page(row[0][:LINE] + _BEYOND)  # if no other line follows, this one read answers every seek

    def drop(self, key: bytes) -> None:
        for _, _, rows in self._read:
            rows.pop(key, None)

    def _page(self, after: bytes) -> tuple[bytes, dict[bytes, bytes]]:
        for start, end, rows in self._read:
            if start <= after < end:
                return end, rows
        rows = dict(self._backend.scan_records(self._prefix, after, _PAGE))
        end = max(rows) if len(rows) == _PAGE else _BEYOND
        self._read = [(after, end, rows), *self._read[:7]]
        return end, rows


def groups(backend: Backend, envelope: Envelope, graph: str | None = None) -> list[tuple[bytes, Entry]]:
    """The prefix and the first entry of each."""
    prefix = QUEUED if graph is None else graph_prefix(graph)
    return [
        (group, read_entry(envelope, value))
        for group, value in Pages(backend, prefix).distinct(prefix, GROUP)
    ]


def depths(backend: Backend, envelope: Envelope) -> Counter[str]:
    """How many runs each queue holds. It may take time in proportion to that."""
    counts = Counter[str]()
    for group, first in groups(backend, envelope):
        if first.queue:
            counts[first.queue] += backend.count_records(group)
    return counts
