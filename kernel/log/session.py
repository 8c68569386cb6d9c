"""Load, decide, append: the one loop through which anything is written to a thread."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from foldline.kernel.concurrency.executor import End
from foldline.kernel.concurrency.pool import in_thread
from foldline.kernel.errors import (
    FoldlineError,
    LogDamaged,
    LogError,
    LogUnavailable,
    ThreadBusy,
    ThreadErased,
)
from foldline.kernel.log.commits import chained, origin
from foldline.kernel.log.event_store import EventStore, Folded
from foldline.kernel.log.listing import head_of
from foldline.kernel.log.port import Append, Refusal
from foldline.kernel.log.readonly import refuse_in_replay
from foldline.kernel.log.writer import Outcome
from foldline.kernel.model.events import Batch, Erased, Event
from foldline.kernel.model.fold import FOLDS, close_commit
from foldline.kernel.model.index import INDEXED, index_changes
from foldline.kernel.model.thread import Thread

T = TypeVar("T")
Rule = Callable[[Thread, int], Iterable[Any]]
"""Given the thread and the time, yields events."""
Attempt = Callable[[Append], Refusal | None]

_MOST_REPEATS = 10
_LARGEST_ON_A_LOOP = 2**20  # stored bytes of a thread
_SNAPSHOT_AFTER = 4096
"""Bytes of commits, below which no snapshot is worth taking."""


class KeyClaimed(FoldlineError):
    """Another thread holds a business key that the commit claims."""


class Session:
    """A thread's fold, kept in step with the log.

    A journal may begin from a guess: the thread as this process last saw it, or an empty one. The
    compare-and-swap of its first append proves the guess; any other conclusion is checked by loading.

    A rule's events are folded before they are stored, so `thread` may be ahead of the log. What
    another lane acts on, it takes through `read`.

    An owner's journal ends with its hold on the thread. `thread` then stays as it was, so that
    tasks which still run never see the steps of the next owner.
    """

    def __init__(
        self,
        event_store: EventStore,
        thread_id: str,
        *,
        owner: str = "",
        likely_new: bool = False,
        tx: object = None,
    ) -> None:
        refuse_in_replay(f"thread {thread_id}")
        self.event_store = event_store
        self.clock = event_store.clock
        self.blocking = event_store.backend.blocking
        self._owner = owner
        self._tx = tx
        self.may_hold = False  # whether the log may name the owner
        self._held = self._proven = self._over = False
        self._trouble: LogError | None = None  # a fenced commit may or may not be stored, so none may follow
        self._successor: Thread | None = None  # the thread as it was found in other hands
        self._refused_at = self._repeats = -1
        self.lock = threading.Lock()
        guess = event_store.take(thread_id)
        self._folded = guess or Folded(Thread(thread_id))
        self.thread = self._folded.thread
        self._sound = guess is not None or likely_new  # False also while it holds events that are not stored

    def commit(self, rule: Rule, fenced: bool = False, then: Callable[[], None] | None = None) -> list[Any]:
        """Durably appends what the rule decides; if `fenced`, only while the owner holds the thread.

        `then` is called once a fenced commit is stored, before any other is decided.
        """
        with self.lock:
            while (self._held and self._sound and not self._trouble) or self._catch_up(fenced):
                batch, append = self._decide(rule)
                if self._proven if append is None else self._store(batch, append, fenced, self._append):
                    if then is not None:
                        then()
                    return batch.events
                self._sound = False
        if fenced:
            raise lost(self._successor or self.thread)
        return edit(self.event_store, self.thread.id, rule)  # such as a call's late result

    def start_commit(self, rule: Rule, fenced: bool, then: Callable[[], None] | None, end: End) -> None:
        """`commit` without waiting, for an event loop. It decides here unless that could take long.

        Another thread stores the commit and gives up the lock, since blocking code on the loop may
        want that lock before the loop runs again.
        """

        def landed(outcome: Outcome) -> None:
            if outcome is None:
                end(finish, lambda _: None)
            else:
                again = (lambda _: outcome) if isinstance(outcome, Refusal) else self._append_again
                in_thread(partial(end, finish, again))

        def finish(attempt: Attempt) -> list[Any]:
            try:
                if append is not None and self._store(batch, append, fenced, attempt):
                    if then is not None:
                        then()
                    return batch.events
            finally:
                self.lock.release()
            return self.commit(rule, fenced, then)

        is_small = self._folded.snapshot_size + self._folded.tail_size < _LARGEST_ON_A_LOOP
        if is_small and not self.event_store.closed and self.lock.acquire(blocking=False):
            try:
                if self._sound and self._catch_up(fenced):
                    batch, append = self._decide(rule)
                    if append is not None:
                        return self.event_store.writer.submit(append, landed)
            except BaseException:
                self.lock.release()
                raise
            self.lock.release()
        return in_thread(partial(end, self.commit, rule, fenced, then))

    def is_stored(self, thread: Thread) -> bool:
        """Whether all that was just read from this object is in the log. A failed commit replaces it."""
        return self._sound and thread is self.thread

    def read(self, look: Callable[[Thread], T]) -> T:
        """Looks at stored events only, so it waits for a commit that is under way."""
        with self.lock:
            if not (self._sound or self._over):
                self._load()
            if not self._sound:
                raise lost(self._successor or self.thread)
            return look(self.thread)

    def forget(self) -> None:
        """The next commit is decided on the thread as the log has it then."""
        with self.lock:
            self._sound = False

    def close(self) -> None:
        with self.lock:
            if self._sound and self._proven and self._tx is None:
                self.event_store.keep(self._folded)
            self._over, self._sound = True, False

    def _catch_up(self, fenced: bool) -> bool:
        """Whether a commit may be decided, once the thread is loaded if it has to be."""
        if fenced and self._trouble:
            raise self._trouble
        if not (self._sound or self._over):
            self._load()
        return not self._over and (not fenced or self.thread.owner == self._owner)

    def _load(self) -> None:
        folded = self.event_store.load(self.thread.id)
        self.may_hold = folded.thread.owner == self._owner
        if self._held and not self.may_hold:
            self._over, self._successor = True, folded.thread
        else:
            self._folded, self.thread = folded, folded.thread
            self._sound = self._proven = True

    def _decide(self, rule: Rule) -> tuple[Batch, Append | None]:
        """Folds the rule's events. There is nothing to append if it has none, or failed on a guess."""
        thread, now = self.thread, self.clock.now()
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
            events = []
        batch = Batch(now, events, thread.request)
        if not events:
            return batch, None
        body, expected, previous = self.event_store.envelope.encode(batch), thread.position, thread.hash
        close_commit(thread, expected + 1, chained(thread.hash or origin(thread.id), body), now)
        if thread.owner == self._owner:
            self.may_hold = True
        reindex = not thread.owner or before != (thread.status, thread.owner, thread.graph)
        append = Append(expected, head_of(thread), body, reindex, expected_hash=previous or None)
        if not INDEXED.isdisjoint(map(type, events)):
            labels, claims, releases = index_changes(thread, events)
            erase = type(events[0]) is Erased
            append = replace(append, labels=labels, claims=claims, releases=releases, erase=erase)
            if erase:
                self._folded = Folded(thread)
        folded = self._folded
        folded.tail_size += len(body)
        if folded.tail_size > _SNAPSHOT_AFTER and folded.wants_snapshot(len(body)):
            append = replace(append, snapshot=folded.snapshot(self.event_store.envelope))
        return batch, append

    def _store(self, batch: Batch, append: Append, fenced: bool, attempt: Attempt) -> bool:
        try:
            refusal = attempt(append)
        except BaseException as error:
            if fenced:
                cut_short = LogError(
                    f"a commit to thread {self.thread.id} was interrupted, so this call stops"
                )
                self._trouble = error if isinstance(error, LogError) else cut_short
            raise
        if refusal is not None:
            self._refused(append, refusal)
            return False
        if not (self._held and append.head.owner == self._owner):
            holds = append.head.owner == self._owner
            self._over = self._held
            self._held = self.may_hold = holds
            self._proven = True
        self._sound = True
        for probe in self.event_store.probes:
            probe.committed(self.thread, batch)
        return True

    def _refused(self, append: Append, refusal: Refusal) -> None:
        thread_id, position = self.thread.id, append.expected
        if refusal is Refusal.CLAIMED:
            self._load()  # the caller goes on, and must not see the intent that was refused
            raise KeyClaimed(f"another thread holds a key that thread {thread_id} claims")
        self._repeats = self._repeats + 1 if position == self._refused_at else 0
        self._refused_at = position
        if self._repeats < _MOST_REPEATS:
            return
        # Appends are refused, yet loading shows nothing new.
        if self._tx is not None:
            raise ThreadBusy(f"thread {thread_id} was already started in this transaction; commit it first")
        raise LogDamaged(f"thread {thread_id} has lost the commits after {position}. Run: foldline verify")

    def _append(self, append: Append) -> Refusal | None:
        event_store = self.event_store
        if self._tx is not None:
            return event_store.backend.append_within(self._tx, append)
        if not event_store.closed:
            try:
                return (
                    event_store.writer.append(append)
                    if self.blocking
                    else event_store.backend.append((append,))[0]
                )
            except LogUnavailable:
                pass
        return self._append_again(append)

    def _append_again(self, append: Append) -> Refusal | None:
        event_store = self.event_store
        refusal = event_store.with_retry(event_store.writer.append, append)
        if refusal is Refusal.MOVED:  # perhaps by this very commit, whose reply was lost
            found = event_store.with_retry(
                event_store.backend.read, append.head.thread_id, append.expected, 1
            )
            if found and found[0].hash == append.head.hash:
                return None
        return refusal


def lost(thread: Thread) -> FoldlineError:
    if not thread.scopes:
        return ThreadErased(f"thread {thread.id} was erased while it ran")
    return ThreadBusy(f"thread {thread.id} was taken over while this call ran it, so this call stops")


def edit(event_store: EventStore, thread_id: str, rule: Rule) -> list[Event]:
    """One commit to a thread."""
    session = Session(event_store, thread_id)
    try:
        return session.commit(rule)
    finally:
        session.close()
