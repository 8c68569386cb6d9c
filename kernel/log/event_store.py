"""An open log in one process: its backend, writer, leases and cache, and the reads that all callers share."""

import heapq
import os
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import msgspec

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.errors import LogDamaged, LogError, LogUnavailable
from foldline.kernel.log import search
from foldline.kernel.log.cache import FoldCache, Folded
from foldline.kernel.log.commits import Envelope
from foldline.kernel.log.leases import Leases
from foldline.kernel.log.listing import ASLEEP, lists_of
from foldline.kernel.log.port import ENDS, Append, Backend, Commit, Head, Refusal
from foldline.kernel.log.shapes import SHAPES, ShapeOrder
from foldline.kernel.log.writer import Writer
from foldline.kernel.model.events import Batch
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.thread import Thread
from foldline.kernel.plan.graph import Declaration, Plan

T = TypeVar("T")
_MOST_UNCOMMITTED = 64
FIRST_PAGE, _LARGEST_PAGE, _PAGE_BYTES = 32, 512, 4 * 2**20


class Probe(Protocol):
    """Watches the runs of a log, for tracing and metrics."""

    def around(self, kind: str, name: str, subject: Any) -> AbstractContextManager[object]:
        """Wraps a "graph" (the subject is its Run), or a "node", "edge" or "effect" (a Context)."""

    def committed(self, thread: Thread, batch: Batch) -> None: ...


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
        self.envelope.padding = backend.record_padding
        self.clock = clock or Clock()
        self.lease = lease
        self.probes: tuple[Probe, ...] = ()
        self.closed = False
        self.compiled: set[Declaration] = set()  # of this process's graphs that index keys
        self._saved: dict[tuple[str, Declaration], int] = {}  # plans in the log, and until when that holds
        self.shape_order = ShapeOrder(backend, self.envelope)
        self._begin_process()
        _OPEN.add(self)

    def _begin_process(self) -> None:
        self.writer = Writer(self.backend)
        self.leases = Leases(self.backend, self.clock, self.lease)
        self.cache = FoldCache()
        self.uncommitted: OrderedDict[tuple[int, str], Folded] = OrderedDict()
        self.on_end: Callable[[str], None] | None = None  # told of each thread that this process ends
        self.limiters: dict[str, Any] = {}  # see limiter.py

    def with_retry(self, call: Callable[..., T], *args: Any) -> T:
        waited, pause = 0.0, 0.02
        while True:
            if self.closed:
                raise LogError("this log has been closed")
            try:
                return call(*args)
            except LogUnavailable:
                if waited >= self.retry_seconds:
                    raise
            self.clock.sleep(pause)
            waited, pause = waited + pause, min(pause * 2, 1.0)

    def append_again(self, append: Append) -> Refusal | None:
        """Repeats an append whose reply was lost, until the log answers."""
        refusal = self.with_retry(self.writer.write, append)
        return None if refusal is Refusal.MOVED and self.holds(append) else refusal

    def announce(self, stored: Tx) -> None:
        """Tells this process's listeners of a commit that it has made."""
        thread = stored.thread
        for probe in self.probes:
            probe.committed(thread, Batch(stored.now, stored.events, thread.request))
        if (hear := self.on_end) and thread.status in ENDS:
            hear(thread.id)

    def holds(self, append: Append) -> bool:
        """Whether this very commit is stored."""
        found = self.with_retry(self.backend.read, append.head.thread_id, append.expected, 1)
        return bool(found) and found[0].hash == append.head.hash

    def load(self, thread_id: str) -> Folded:
        folded, commits = self.from_snapshot(thread_id)
        deque(self.envelope.replay(folded.thread, commits), 0)
        return folded

    def catch_up(self, known: Folded) -> Folded:
        """Brings an earlier fold up to date if it lacks only a page of commits, and else loads the thread."""
        page = self.with_retry(self.backend.read, known.thread.id, known.thread.position, FIRST_PAGE)
        if len(page) < FIRST_PAGE:
            with suppress(LogDamaged):  # it is of another history
                deque(self.envelope.replay(known.thread, page), 0)
                known.tail_size += sum(len(commit.body) for commit in page)
                known.indexed = None
                return known
        return self.load(known.thread.id)

    def from_snapshot(self, thread_id: str) -> tuple[Folded, Sequence[Commit]]:
        """The thread at its snapshot, or else empty, and the commits that are yet to be folded into it."""
        tail = self.with_retry(self.backend.tail, thread_id)
        thread = self.envelope.restore(thread_id, tail.snapshot) if tail.snapshot else None
        commits = list(self.commits(thread_id)) if tail.snapshot and thread is None else tail.commits
        size = len(tail.snapshot or b"") if thread else 0
        sizes = [len(commit.body) for commit in commits]
        thread = thread or Thread(thread_id)
        return Folded(thread, size, sum(sizes), max(sizes, default=0), thread.checkpoints), commits

    def look(self, thread_id: str, at: Callable[[Thread], T], head: Head | None = None) -> T:
        """Reads the thread as it stands, without loading it if this process has lately seen its last commit.

        `at` must neither change the thread nor keep any part of it. A recent `head` spares a read.
        """
        folded = self.cache.take(thread_id)
        head = head or (self.head(thread_id) if folded else None)
        if folded and head and 0 < head.position - folded.thread.position < FIRST_PAGE:
            folded = self.catch_up(folded)
        elif not (folded and head and head.hash == folded.thread.hash):
            folded = self.load(thread_id)
        seen = at(folded.thread)
        self.cache.keep(folded)
        return seen

    def keep_uncommitted(self, tx: object, folded: Folded) -> None:
        """No load sees what an application's open transaction has appended, so its next call starts here."""
        self.uncommitted[id(tx), folded.thread.id] = folded
        if len(self.uncommitted) > _MOST_UNCOMMITTED:
            self.uncommitted.popitem(last=False)

    def commits(self, thread_id: str, after: int = 0, *, likely_last: int = 0) -> Iterator[Commit]:
        """All past a position. A page ends near `likely_last`, where the caller expects to stop."""
        limit = FIRST_PAGE
        while True:
            if after < likely_last:
                limit = min(limit, likely_last - after + FIRST_PAGE // 2)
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
        lists = {each: None for status in statuses for each in lists_of(status) if asleep or each != ASLEEP}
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

    def knows(self, plan: Plan) -> bool:
        """Whether `save_plan` has nothing to do."""
        return self._saved.get((plan.version, plan.declaration), 0) > self.clock.now()

    def save_plan(self, plan: Plan) -> None:
        """Stores a graph's nodes, edges and state keys, for readers that do not have its code."""
        if records := self.unsaved(plan):
            self.with_retry(self.backend.put_records, records)
            self._saved[plan.version, plan.declaration] = self.clock.now() + search.DECLARATION_LIFE

    def unsaved(self, plan: Plan) -> dict[bytes, bytes]:
        """The records of the plan that the log does not have."""
        if self.knows(plan):
            return {}
        shape, declaration = map(msgspec.msgpack.encode, (plan.shape, plan.declaration))
        records = {_shape_key(plan.version): shape, search.declaration_key(declaration): declaration}
        records |= self.with_retry(
            self.shape_order.unsaved, plan.name, plan.version, plan.shape, self.clock.now()
        )
        found = self.with_retry(self.backend.get_records, list(records))
        if len(found) == len(records):
            self._saved[plan.version, plan.declaration] = self.clock.now() + search.DECLARATION_LIFE
        return {key: self.envelope.seal(data) for key, data in records.items() if key not in found}

    def shape(self, version: str) -> dict[str, Any] | None:
        key = _shape_key(version)
        record = self.with_retry(self.backend.get_records, [key]).get(key)
        return None if record is None else dict(msgspec.msgpack.decode(self.envelope.unseal(record)))

    def close(self) -> None:
        if not self.closed:
            self.closed = self.writer.closed = True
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
