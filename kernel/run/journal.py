"""Load, decide, append: the one loop through which anything is written to a thread."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from foldline.kernel.commits import chained, origin
from foldline.kernel.errors import (
    FoldlineError,
    LogDamaged,
    LogError,
    LogUnavailable,
    ThreadBusy,
    ThreadErased,
)
from foldline.kernel.events import Batch, Erased, Event
from foldline.kernel.fold import FOLDS, close_commit
from foldline.kernel.index import INDEXED, index_changes
from foldline.kernel.port import Append, Refusal
from foldline.kernel.run.clock import Clock
from foldline.kernel.run.logbook import Folded, Logbook
from foldline.kernel.run.readonly import refuse_in_replay
from foldline.kernel.thread import Thread, head_of

T = TypeVar("T")
Rule = Callable[[Thread, int], Iterable[Any]]
"""Given the thread and the time, yields events."""

_MOST_REPEATS = 10
_SNAPSHOT_AFTER = 4096
"""Bytes of commits. A snapshot also waits for as many bytes as it takes itself, so the work is linear."""


class KeyClaimed(FoldlineError):
    """Another thread holds a business key that the commit claims."""


class Journal:
    """A thread's fold, kept in step with the log.

    A journal may begin from a guess: the thread as this process last saw it, or an empty one. The
    compare-and-swap of its first append proves the guess; any other conclusion is checked by loading.

    A rule's events are folded before they are stored, so `thread` may be ahead of the log. What
    another lane acts on, it takes through `read`.

    An owner's journal ends with its hold on the thread. `thread` then stays as it was, so that
    tasks which still run never see the steps of the next owner.
    """

    def __init__(
        self, book: Logbook, thread_id: str, *, owner: str = "", likely_new: bool = False, tx: object = None
    ) -> None:
        refuse_in_replay(f"thread {thread_id}")
        self.book = book
        self.clock = book.clock
        self.blocking = book.backend.blocking
        self._owner = owner
        self._tx = tx
        self.may_hold = False  # whether the log may name the owner
        self._held = self._proven = self._over = False
        self._trouble: LogError | None = None  # a fenced commit may or may not be stored, so none may follow
        self._successor: Thread | None = None  # the thread as it was found in other hands
        self._lock = threading.Lock()
        guess = book.take(thread_id)
        self._folded = guess or Folded(Thread(thread_id))
        self.thread = self._folded.thread
        self._sound = guess is not None or likely_new  # False also while it holds events that are not stored

    def commit(self, rule: Rule, fenced: bool = False, then: Callable[[], None] | None = None) -> list[Event]:
        """Durably appends what the rule decides; if `fenced`, only while the owner holds the thread.

        `then` is called once a fenced commit is stored, before any other is decided.
        """
        with self._lock:
            if fenced and self._trouble:
                raise self._trouble
            refused_at, repeats = -1, 0
            while not self._over:
                if not self._sound:
                    self._load()
                    continue
                thread = self.thread
                if fenced and thread.owner != self._owner:
                    break
                now = self.clock.now()
                if thread.position == refused_at and (repeats := repeats + 1) > _MOST_REPEATS:
                    raise self._out_of_reach(thread)
                refused_at = thread.position
                before = (thread.status, thread.owner, thread.graph)
                events: list[Any] = []
                try:
                    for event in rule(thread, now):
                        self._sound = False
                        FOLDS[type(event)](thread, event, now)
                        events.append(event)
                except Exception:
                    if self._proven:
                        raise
                else:
                    if self._store(thread, events, now, before, fenced) if events else self._proven:
                        if then:
                            then()
                        return events
                self._sound = False
        if fenced:
            raise _lost(self._successor or self.thread)
        return edit(self.book, self.thread.id, rule)  # such as a call's late result

    def is_stored(self, thread: Thread) -> bool:
        """Whether all that was just read from this object is in the log. A failed commit replaces it."""
        return self._sound and thread is self.thread

    def read(self, look: Callable[[Thread], T]) -> T:
        """Looks at stored events only, so it waits for a commit that is under way."""
        with self._lock:
            if not (self._sound or self._over):
                self._load()
            if not self._sound:
                raise _lost(self._successor or self.thread)
            return look(self.thread)

    def forget(self) -> None:
        """The next commit is decided on the thread as the log has it then."""
        self._sound = False

    def close(self) -> None:
        with self._lock:
            if self._sound and self._proven and self._tx is None:
                self.book.keep(self._folded)
            self._over, self._sound = True, False

    def _load(self) -> None:
        folded = self.book.load(self.thread.id)
        self.may_hold = folded.thread.owner == self._owner
        if self._held and not self.may_hold:
            self._over, self._successor = True, folded.thread
        else:
            self._folded, self.thread = folded, folded.thread
            self._sound = self._proven = True

    def _out_of_reach(self, thread: Thread) -> FoldlineError:
        """Appends are refused, yet loading shows nothing new."""
        if self._tx is not None:
            return ThreadBusy(f"thread {thread.id} was already started in this transaction; commit it first")
        return LogDamaged(
            f"thread {thread.id} has lost the commits after {thread.position}. Run: foldline verify"
        )

    def _store(self, thread: Thread, events: list[Any], now: int, before: object, fenced: bool) -> bool:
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
        labels, claims, releases = (
            _NO_INDEXES if INDEXED.isdisjoint(map(type, events)) else index_changes(thread, events)
        )
        if holds := thread.owner == self._owner:
            self.may_hold = True
        append = Append(expected, head_of(thread), body, reindex, labels, claims, releases, snapshot, erase)
        try:
            refusal = self._append(append)
        except BaseException as error:
            if fenced:
                cut_short = LogError(f"a commit to thread {thread.id} was interrupted, so this call stops")
                self._trouble = error if isinstance(error, LogError) else cut_short
            raise
        if refusal is Refusal.CLAIMED:
            self._load()  # the caller goes on, and must not see the intent that was refused
            raise KeyClaimed(f"another thread holds a key that thread {thread.id} claims")
        if refusal is not None:
            return False
        self._over = self._held and not holds
        self._held = self.may_hold = holds
        self._sound = self._proven = True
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


def edit(book: Logbook, thread_id: str, rule: Rule) -> list[Event]:
    """One commit to a thread."""
    journal = Journal(book, thread_id)
    try:
        return journal.commit(rule)
    finally:
        journal.close()


class Scratch:
    """Stands in for a journal when a graph has no log: it folds, and stores nothing."""

    blocking = False
    may_hold = False
    clock = Clock()

    def __init__(self, thread_id: str) -> None:
        self.thread = Thread(thread_id)
        self._lock = threading.Lock()

    def commit(self, rule: Rule, fenced: bool = False, then: Callable[[], None] | None = None) -> list[Event]:
        with self._lock:
            thread, now = self.thread, self.clock.now()
            if fenced and thread.owner is None:
                raise _lost(thread)
            events = []
            for event in rule(thread, now):
                FOLDS[type(event)](thread, event, now)
                events.append(event)
            close_commit(thread, thread.position + 1, b"", now)
            if then:
                then()
            return events

    def is_stored(self, thread: Thread) -> bool:
        return True

    def read(self, look: Callable[[Thread], T]) -> T:
        return look(self.thread)

    def close(self) -> None:
        self.thread.owner = None  # tasks that still run stop at their next commit
