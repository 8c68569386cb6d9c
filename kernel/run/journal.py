"""Load, decide, append: the one loop through which anything is written to a thread."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from foldline.kernel.commits import chained, origin
from foldline.kernel.errors import FoldlineError, LogUnavailable, ThreadBusy, ThreadErased
from foldline.kernel.events import Batch, Erased, Event
from foldline.kernel.fold import FOLDS, close_commit
from foldline.kernel.index import INDEXED, index_changes
from foldline.kernel.port import Append, Refusal
from foldline.kernel.run.clock import Clock
from foldline.kernel.run.logbook import Folded, Logbook
from foldline.kernel.thread import Thread, head_of

Rule = Callable[[Thread, int], Iterable[Any]]
"""Given the thread and the time, yields events."""

_SNAPSHOT_AFTER = 4096
"""Bytes of commits. A snapshot also waits for as many bytes as it takes itself, so the work is linear."""


class KeyClaimed(FoldlineError):
    """Another thread holds a business key that the commit claims."""


class Journal:
    """A thread's fold, kept in step with the log.

    A journal may begin from a guess: the thread as this process last saw it, or an empty one. The
    compare-and-swap of its first append proves the guess; any other conclusion is checked by loading.
    """

    def __init__(self, book: Logbook, thread_id: str, *, likely_new: bool = False, tx: object = None) -> None:
        self.book = book
        self.clock = book.clock
        self.blocking = book.backend.blocking
        self._tx = tx
        self._lock = threading.Lock()
        self._closed = False
        guess = book.take(thread_id)
        self._folded = guess or Folded(Thread(thread_id))
        self.thread = self._folded.thread
        self._proven = False
        self.sound = guess is not None or likely_new  # False also while it holds events that are not stored

    def commit(
        self, rule: Rule, owner: str | None = None, then: Callable[[], None] | None = None
    ) -> list[Event]:
        """Durably appends what the rule decides. With an owner, only while that owner holds the thread.

        `then` is called once it is stored, before any other commit is decided.
        """
        with self._lock:
            if self._closed:
                return edit(self.book, self.thread.id, rule, owner)
            while True:
                if not self.sound:
                    self._load()
                thread = self.thread
                if owner is not None and thread.owner != owner:
                    raise _lost(thread)
                now = self.clock.now()
                before = (thread.status, thread.owner, thread.graph)
                events: list[Any] = []
                try:
                    for event in rule(thread, now):
                        self.sound = False
                        FOLDS[type(event)](thread, event, now)
                        events.append(event)
                except Exception:
                    if self._proven:
                        raise
                else:
                    if self._store(thread, events, now, before) if events else self._proven:
                        if then:
                            then()
                        return events
                self.sound = False

    def refresh(self) -> Thread:
        with self._lock:
            self._load()
            return self.thread

    def close(self) -> None:
        """Later commits, such as a call's late result, go through a journal of their own."""
        with self._lock:
            if self.sound and self._proven and not self._closed and self._tx is None:
                self.book.keep(self._folded)
            self._closed = True

    def _load(self) -> None:
        self._folded = self.book.load(self.thread.id)
        self.thread = self._folded.thread
        self.sound = self._proven = True

    def _store(self, thread: Thread, events: list[Any], now: int, before: object) -> bool:
        book, folded = self.book, self._folded
        batch = Batch(now, events, thread.request)
        body = book.envelope.encode(batch)
        expected = thread.position
        close_commit(thread, expected + 1, chained(thread.hash or origin(thread.id), body), now)
        snapshot = None
        if erase := type(events[0]) is Erased:
            folded.snapshot_size = folded.tail_size = 0
        folded.tail_size += len(body)
        if folded.tail_size > _SNAPSHOT_AFTER and folded.tail_size > folded.snapshot_size:
            snapshot = book.envelope.snapshot(thread)
            folded.snapshot_size, folded.tail_size = len(snapshot) if snapshot else 2 * folded.tail_size, 0
        reindex = not thread.owner or before != (thread.status, thread.owner, thread.graph)
        indexes = _NO_INDEXES if INDEXED.isdisjoint(map(type, events)) else index_changes(thread, events)
        refusal = self._append(Append(expected, head_of(thread), body, reindex, *indexes, snapshot, erase))
        if refusal is Refusal.CLAIMED:
            raise KeyClaimed(f"another thread holds a key that thread {thread.id} claims")
        if refusal is not None:
            return False
        self.sound = self._proven = True
        for probe in book.probes:
            probe.committed(thread, batch)
        return True

    def _append(self, append: Append) -> Refusal | None:
        book = self.book
        if self._tx is not None:
            return book.backend.append_within(self._tx, append)
        if not book.closed:
            try:
                return book.appender.append(append) if self.blocking else book.backend.append((append,))[0]
            except LogUnavailable:
                pass
        refusal = book.patiently(book.appender.append, append)
        if refusal is Refusal.MOVED:  # perhaps by this very commit, whose reply was lost
            found = book.patiently(book.backend.read, append.head.thread_id, append.expected, 1)
            if found and found[0].hash == append.head.hash:
                return None
        return refusal


_NO_INDEXES: tuple[Sequence[str], Sequence[str], Sequence[str]] = ((), (), ())


def _lost(thread: Thread) -> FoldlineError:
    if not thread.scopes:
        return ThreadErased(f"thread {thread.id} was erased while it ran")
    return ThreadBusy(f"thread {thread.id} was taken over while this call ran it, so this call stops")


def edit(book: Logbook, thread_id: str, rule: Rule, owner: str | None = None) -> list[Event]:
    """One commit to a thread."""
    journal = Journal(book, thread_id)
    try:
        return journal.commit(rule, owner)
    finally:
        journal.close()


class Scratch:
    """Stands in for a journal when a graph has no log: it folds, and stores nothing."""

    blocking = False
    sound = True
    clock = Clock()

    def __init__(self, thread_id: str) -> None:
        self.thread = Thread(thread_id)
        self._lock = threading.Lock()

    def commit(
        self, rule: Rule, owner: str | None = None, then: Callable[[], None] | None = None
    ) -> list[Event]:
        with self._lock:
            thread, now = self.thread, self.clock.now()
            if owner is not None and thread.owner != owner:
                raise _lost(thread)
            events = []
            for event in rule(thread, now):
                FOLDS[type(event)](thread, event, now)
                events.append(event)
            close_commit(thread, thread.position + 1, b"", now)
            if then:
                then()
            return events

    def close(self) -> None:
        pass
