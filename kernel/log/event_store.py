"""One process's hold on a log: its backend, its clock, its heartbeat, and threads lately folded."""

import heapq
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol, TypeVar

import msgspec

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.errors import LogError, LogUnavailable
from foldline.kernel.log.commits import Envelope
from foldline.kernel.log.leases import Leases
from foldline.kernel.log.listing import lists_of
from foldline.kernel.log.port import Backend, Commit, Head
from foldline.kernel.log.writer import Writer
from foldline.kernel.model.events import Batch
from foldline.kernel.model.thread import Thread
from foldline.kernel.plan.graph import Plan

T = TypeVar("T")
SHAPES = b"g"
FIRST_PAGE, _LARGEST_PAGE, _PAGE_BYTES = 32, 512, 4 * 2**20
_LARGE_COMMIT = 2**16
_RECENT_THREADS = 128
_RECENT_BYTES = 32 * 2**20
_RECENT_MICROS = 10_000_000
"""The fence compares positions, and a database that was restored may hold another history at the
same one. So a fold is not trusted for long, nor across an outage."""


class Probe(Protocol):
    """Watches the runs of a log, for tracing and metrics."""

    def around(self, kind: str, name: str, subject: Any) -> AbstractContextManager[object]:
        """Wraps a "graph" (the subject is its Run), or a "node", "edge" or "effect" (a Context)."""

    def committed(self, thread: Thread, batch: Batch) -> None: ...


class Folded(msgspec.Struct):
    thread: Thread
    snapshot_size: int = 0
    tail_size: int = 0  # of the commits since the snapshot
    largest: int = 0  # among them
    kept_at: int = 0

    def wants_snapshot(self, size: int) -> bool:
        """After a commit of this size. Snapshots wait for as many bytes as they take, so the work is linear.

        A large commit opens as quickly as a snapshot of it would, so it is not stored again at once.
        """
        if size > self.largest:
            self.largest = size
        spared = 2 * self.largest if self.largest > _LARGE_COMMIT else 0
        return self.tail_size > self.snapshot_size + spared

    def snapshot(self, envelope: Envelope) -> bytes | None:
        snapshot = envelope.snapshot(self.thread)
        self.snapshot_size = len(snapshot) if snapshot else 2 * self.tail_size
        self.tail_size = self.largest = 0
        return snapshot


class EventStore:
    retry_seconds = 30.0
    """For how many seconds an unreachable database is tried again."""

    def __init__(
        self,
        backend: Backend,
        *,
        lease: float = 10,
        envelope: Envelope | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.backend = backend
        self.envelope = envelope or Envelope()
        self.clock = clock or Clock()
        self.lease = lease
        self.probes: tuple[Probe, ...] = ()
        self.closed = False
        self._shapes: set[str] = set()
        self._begin_process()
        _OPEN.add(self)

    def _begin_process(self) -> None:
        self.writer = Writer(self.backend)
        self.leases = Leases(self.backend, self.clock, self.lease)
        self.calling: list[str] = []  # the keys of effects whose calls run in this process
        self._recent: dict[str, Folded] = {}
        self._recent_bytes = 0
        self._lock = threading.Lock()

    def with_retry(self, call: Callable[..., T], *args: Any) -> T:
        waited, pause = 0.0, 0.02
        while True:
            if self.closed:
                raise LogError("this log has been closed")
            try:
                return call(*args)
            except LogUnavailable:
                with self._lock:
                    self._recent, self._recent_bytes = {}, 0
                if waited >= self.retry_seconds:
                    raise
            self.clock.sleep(pause)
            waited, pause = waited + pause, min(pause * 2, 1.0)

    def load(self, thread_id: str) -> Folded:
        folded, commits = self.from_snapshot(thread_id)
        for _ in self.envelope.replay(folded.thread, commits):
            pass
        return folded

    def from_snapshot(self, thread_id: str) -> tuple[Folded, Sequence[Commit]]:
        """The thread at its snapshot, or else empty, and the commits that are yet to be folded into it."""
        tail = self.with_retry(self.backend.tail, thread_id)
        thread = self.envelope.restore(thread_id, tail.snapshot) if tail.snapshot else None
        commits = list(self.commits(thread_id)) if tail.snapshot and thread is None else tail.commits
        size = len(tail.snapshot or b"") if thread else 0
        sizes = [len(commit.body) for commit in commits]
        return Folded(thread or Thread(thread_id), size, sum(sizes), max(sizes, default=0)), commits

    def look(self, thread_id: str, at: Callable[[Thread], T]) -> T:
        """Reads the thread as it stands, without loading it if this process has lately seen its last commit.

        `at` must neither change the thread nor keep any part of it.
        """
        folded = self.take(thread_id)
        head = folded and self.head(thread_id)
        if not (folded and head and head.hash == folded.thread.hash):
            folded = self.load(thread_id)
        seen = at(folded.thread)
        self.keep(folded)
        return seen

    def commits(self, thread_id: str, after: int = 0) -> Iterator[Commit]:
        limit = FIRST_PAGE
        while True:
            page = self.with_retry(self.backend.read, thread_id, after, limit)
            yield from page
            if len(page) < limit:
                return
            after, limit = page[-1].position, next_page(limit, sum(len(commit.body) for commit in page))

    def head(self, thread_id: str) -> Head | None:
        return self.with_retry(self.backend.head, thread_id)

    def heads(
        self,
        *statuses: str,
        graph: str | None = None,
        before: int | None = None,
        after: Head | None = None,
        newest_first: bool = False,
        asleep: bool = True,
    ) -> Iterator[Head]:
        """Threads of these statuses, by the time since which they have it, a page at a time.

        Without `asleep`, the only waiting threads are those that ask a person.
        """
        lists = (
            dict.fromkeys(each for status in statuses for each in lists_of(status)) if asleep else statuses
        )
        queries = (
            partial(self.backend.heads, each, graph=graph, before=before, newest_first=newest_first)
            for each in lists
        )
        pages = [self._pages(query, after) for query in queries]
        return heapq.merge(*pages, key=lambda head: (head.since, head.thread_id), reverse=newest_first)

    def _pages(self, query: Callable[..., Sequence[Head]], after: Head | None) -> Iterator[Head]:
        limit = 100
        while True:
            page = self.with_retry(partial(query, after=after, limit=limit))
            yield from page
            if len(page) < limit:
                return
            after, limit = page[-1], min(limit * 2, 2000)

    def records(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        after, limit = b"", FIRST_PAGE
        while True:
            page = self.with_retry(self.backend.scan_records, prefix, after, limit)
            yield from page
            if len(page) < limit:
                return
            after, limit = page[-1][0], next_page(limit, sum(len(value) for _, value in page))

    def take(self, thread_id: str) -> Folded | None:
        """The thread as this process last left it. It may be stale, and is the taker's alone."""
        with self._lock:
            folded = self._forget(thread_id)
        return folded if folded and self.clock.now() - folded.kept_at < _RECENT_MICROS else None

    def keep(self, folded: Folded) -> None:
        folded.kept_at = self.clock.now()
        with self._lock:
            self._forget(folded.thread.id)
            self._recent[folded.thread.id] = folded
            self._recent_bytes += folded.snapshot_size + folded.tail_size
            while len(self._recent) > _RECENT_THREADS or self._recent_bytes > _RECENT_BYTES:
                self._forget(next(iter(self._recent)))

    def _forget(self, thread_id: str) -> Folded | None:
        if (folded := self._recent.pop(thread_id, None)) is not None:
            self._recent_bytes -= folded.snapshot_size + folded.tail_size
        return folded

    def has_shape(self, plan: Plan) -> bool:
        """Whether this process knows, without asking, that the log has it."""
        return plan.version in self._shapes

    def save_shape(self, plan: Plan) -> None:
        if not self.has_shape(plan):
            if self.shape(plan.version) is None:
                record = {_shape_key(plan.version): self.envelope.seal(msgspec.msgpack.encode(plan.shape))}
                self.with_retry(self.backend.put_records, record)
            self._shapes.add(plan.version)

    def shape(self, version: str) -> dict[str, Any] | None:
        key = _shape_key(version)
        record = self.with_retry(self.backend.get_records, [key]).get(key)
        return None if record is None else dict(msgspec.msgpack.decode(self.envelope.unseal(record)))

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.leases.close()
            self.backend.close()


def next_page(limit: int, size: int) -> int:
    """How many rows to ask for after a page of `size` bytes: more while they are small, else fewer."""
    return max(1, min(limit * 4, _LARGEST_PAGE, limit * _PAGE_BYTES // (size + 1)))


def _shape_key(version: str) -> bytes:
    return SHAPES + version.encode()


_OPEN: weakref.WeakSet[EventStore] = weakref.WeakSet()


def _after_fork() -> None:
    """A child is another process: it must not pass for its parent, nor wait on its parent's locks."""
    for event_store in _OPEN:
        event_store._begin_process()


os.register_at_fork(after_in_child=_after_fork)
