"""Load, decide, append: the one route by which anything is written to a thread."""

from collections.abc import Callable, Generator, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Concatenate, ParamSpec, TypeVar

from msgspec.structs import replace

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.concurrency.executor import block_on, in_background
from foldline.kernel.concurrency.future import Future, drive
from foldline.kernel.control import GraphBubbleUp
from foldline.kernel.errors import (
    FoldlineError,
    LogDamaged,
    LogError,
    LogUnavailable,
    ThreadBusy,
    ThreadErased,
)
from foldline.kernel.log import search
from foldline.kernel.log.appends import Listed, append_of
from foldline.kernel.log.cache import Folded
from foldline.kernel.log.deferred import Deferred
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.phases import (
    BEHIND,
    CACHEABLE,
    CLOSED,
    CURRENT,
    GUESSED,
    MOVES,
    NEEDS_LOAD,
    OWNING,
    STALE,
    Phase,
)
from foldline.kernel.log.port import ENDS, Append, Refusal
from foldline.kernel.log.queues import key_in_queue
from foldline.kernel.log.readonly import refuse_in_replay
from foldline.kernel.log.transactions import RolledBack, Work, transact
from foldline.kernel.model.events import Batch
from foldline.kernel.model.fold import Tx, close_commit
from foldline.kernel.model.thread import Thread
from foldline.kernel.values.form import encode

P = ParamSpec("P")
T = TypeVar("T")
Rule = Callable[..., Any]
"""Takes a Tx and a command's arguments, emits events and returns a result. It may be run more than once."""

_MOST_REFUSALS = 10
_MAX_SHARED_BYTES = 2**20  # a commit that holds this much takes no further command
_SLOW_LOAD = 2**15  # stored bytes of a thread that takes longer to load than a round trip takes
_LARGEST_ON_A_LOOP = 2**20  # stored bytes of a thread whose commits an event loop may encode


class KeyClaimed(FoldlineError):
    """Another thread holds a business key that the commit claims."""


class Request(Future, eq=False):
    """A command in the mailbox. It resolves to the rule's result once the rule's events are durable."""

    rule: Rule
    args: tuple[Any, ...]
    fenced: bool  # only the thread's owner may commit it
    alone: bool = False  # a commit that it shared has failed, so each of them gets one of its own


class Session:
    """A thread's fold and a mailbox of commands for it. `phases.py` has its state machine.

    Whoever finds no commit in flight decides all queued commands into one. Their events are folded
    before they are stored, so `thread` may be ahead of the log; a command's result never is.
    Once an owner has lost or released the thread, `thread` no longer changes.
    """

    records: Mapping[bytes, bytes] = MappingProxyType({})  # to write in the application's transaction too
    _refused_at = _refusals = -1

    def __init__(
        self,
        store: EventStore | None,
        thread_id: str,
        owner: str = "",
        likely_new: bool = False,
        tx: Any = None,
        contended: bool = False,
    ) -> None:
        """Without a store, events are only folded. `tx` is the application's own open transaction.

        If the thread is `contended`, other processes may well have committed since this one last did.
        """
        self._store, self._owner, self._tx = store, owner, tx
        self._mailbox: list[Request] = []
        self._in_flight: dict[None, list[Request]] = {}  # `setdefault` lets one batch in, as a lock would
        self._lost: FoldlineError | None = None  # why no fenced command can be committed any more
        self.may_own = self._outdated = False  # `may_own`: the log may name this session's owner
        self.deferred: Deferred | None = None
        self.transaction: Callable[[Thread, int], Tx] = Tx
        self._notes: list[tuple[Rule, tuple[Any, ...]]] = []
        if store is None:
            self.clock, self.blocking, self.phase, guess = Clock(), False, CURRENT, None
        else:
            refuse_in_replay(thread_id)
            self.clock, self.blocking = store.clock, store.backend.blocking
            guess = None if tx is None else store.uncommitted.pop((id(tx), thread_id), None)
            guess = guess or store.cache.take(thread_id)
            self.phase = GUESSED if guess or likely_new else STALE
            if contended and guess and guess.snapshot_size + guess.tail_size > _SLOW_LOAD:
                self.phase = BEHIND
        self._folded = guess or Folded(Thread(thread_id))
        self.thread = self._folded.thread
        self.stored_signals = 0  # how many of the thread's signals are known to be durable

    @classmethod
    def detached(cls, thread: Thread, owner: str, transaction: Callable[[Thread, int], Tx]) -> "Session":
        """Owns a copy of a thread, and stores nothing."""
        session = cls(None, thread.id, owner)
        session.thread, session._folded, session.transaction = thread, Folded(thread), transaction
        session.phase, thread.owner, session.stored_signals = OWNING, owner, thread.signals
        return session

    def send(self, rule: Rule, args: tuple[Any, ...], fenced: bool, may_block: bool) -> Request:
        """Queues a command. With `may_block` the caller does the I/O itself, if no commit is in flight."""
        request = Request(rule, args, fenced)
        self._mailbox.append(request)
        drive(self._serve(request if may_block else None))
        return request

    def note(self, rule: Rule, *args: Any) -> None:
        """Queues a command that needs no commit of its own: it goes first in the owner's next one."""
        self._notes.append((rule, args))

    def noted(self, rule: Rule) -> list[tuple[Any, ...]]:
        """The arguments of this rule's notes that are not yet stored."""
        return [args for noted, args in self._notes[:] if noted is rule]

    def forget(self) -> None:
        """The next commit is decided on the thread as the log has it then."""
        self._outdated = True

    @property
    def idle(self) -> bool:
        return not (self._in_flight or self._mailbox)

    def close(self) -> None:
        phase, self.phase = self.phase, CLOSED  # so a commit that begins later loads a fold of its own
        cacheable = phase in CACHEABLE and not self._in_flight
        if cacheable and (store := self._store) and not (self.deferred and self.deferred.events):
            if self._tx is None:
                store.cache.keep(self._folded)
            else:
                store.keep_uncommitted(self._tx, self._folded)

    def _serve(self, own: Request | None) -> Iterator[Future]:
        """Commits until the mailbox is empty. Only for `own` does it wait in the caller's thread."""
        mailbox, in_flight = self._mailbox, self._in_flight
        while mailbox:
            batch: list[Request] = []
            try:
                if in_flight.setdefault(None, batch) is not batch:
                    return
                batch += mailbox
                del mailbox[: len(batch)]
                if batch:
                    yield from self._commit(batch, (own is not None and not own.done) or not self.blocking)
            except BaseException as error:
                for request in batch:
                    request.error = error
                if own is not None and not isinstance(error, Exception) and own not in batch:
                    own.error = error  # the caller's thread was interrupted, whoever's commit it was making
                    batch.append(own)
            finally:  # with no call, since Python may raise KeyboardInterrupt after any
                if None in in_flight and in_flight[None] is batch:
                    del in_flight[None]
            for request in batch:
                request.resolve()

    def _commit(self, batch: list[Request], inline: bool) -> Iterator[Future]:
        """One try. Requests that need another go back to the mailbox, and the others stay in `batch`."""
        if self._outdated:
            self.phase, self._outdated = MOVES[self.phase]["decide"], False
        if self.phase in NEEDS_LOAD:
            if self._lost and all(request.fenced for request in batch):
                raise self._lost
            yield from _io(inline, self._load)
        elif not inline and self._folded.snapshot_size + self._folded.tail_size > _LARGEST_ON_A_LOOP:
            yield in_background(tuple)
        store, folded, before = self._store, self._folded, self.phase
        tx, listed = self._begin()
        thread = tx.thread
        notes = self._decide(tx, batch, before)
        if notes is None or not tx.events:
            if notes is None or before is GUESSED:
                self._retry(batch, keep_failed=before is not GUESSED)
            elif self.phase is not CLOSED:
                self.phase = before
            return
        if owned := thread.owner == self._owner:
            self.may_own = True
        if store is None:
            close_commit(thread, thread.position + 1, b"", tx.now)
        elif not (self.deferred and before is OWNING and self.deferred.take(tx)):
            content, position = Batch(tx.now, tx.events, thread.request), thread.position
            if not (shared := type(batch[-1].value) is Work):
                try:
                    append = append_of(folded, content, store.envelope, listed)
                except Exception as error:
                    self._blame(batch, error)
                    return
            try:
                try:
                    if shared:
                        refusal, tx, notes = yield from _io(
                            inline, self._transact, store, tx, listed, notes, batch
                        )
                        thread, content = tx.thread, Batch(tx.now, tx.events, tx.thread.request)
                    elif not inline:
                        refusal = yield from store.writer.queued(append)
                    elif self._tx is None:
                        refusal = store.writer.write(append)
                    else:
                        append = replace(append, records={**append.records, **self.records})
                        refusal = store.backend.append_within(self._tx, append)
                except LogUnavailable:
                    if shared or self._tx is not None:
                        raise
                    refusal = yield from _io(inline, store.append_again, append)
            except RolledBack as rollback:
                yield from _io(inline, self._load)  # tasks go on, and must not see its intent
                batch[-1].error = rollback
                self._retry(batch, keep_failed=True)
                return
            except BaseException as error:
                self._break(batch, error)
                raise
            if refusal is not None:
                yield from self._refused(position, refusal, batch, inline)
                return
            if self.deferred:
                self.deferred.events = []
            for probe in store.probes:
                probe.committed(thread, content)
            if (hear := store.on_end) and thread.status in ENDS:
                hear(thread.id)
        self.phase, self.may_own = MOVES[self.phase]["owned" if owned else "stored"], owned
        self.stored_signals = thread.signals
        if notes:
            del self._notes[:notes]

    def _begin(self) -> tuple[Tx, Listed]:
        """From here on the fold is ahead of the log. Also gives how the indexes have the thread."""
        store, folded = self._store, self._folded
        thread = folded.thread
        queued = None if thread.queued_at is None else key_in_queue(thread)
        listed = (thread.status, thread.owner, thread.graph, queued)
        if thread.search and store and not folded.indexed:
            folded.indexed = search.indexed(thread, store.envelope.index_secret)
        self.phase = MOVES[self.phase]["decide"]
        return self.transaction(thread, self.clock.now()), listed

    def _decide(self, tx: Tx, batch: list[Request], phase: Phase) -> int | None:
        """Runs the rules, and gives the number of notes taken. None if the fold must be loaded again."""
        events, owner, notes, size = tx.events, tx.thread.owner, 0, 0
        owning = phase is OWNING and self._lost is None
        if self._notes and owning and _has_fenced(batch):
            for rule, args in self._notes[:]:
                rule(tx, *args)
                notes += 1
        for request in batch:
            start = len(events)
            try:
                if request.fenced and not owning:
                    raise self._lost or _lost(tx.thread)
                request.value = request.rule(tx, *request.args)
            except (Exception, GraphBubbleUp) as error:
                request.error = error
                if len(events) > start or phase is GUESSED:
                    return None
            if request is not batch[-1]:
                size += len(encode(events[start:])) if self._store else 0
                last = request.alone or type(request.value) is Work
                if last or size > _MAX_SHARED_BYTES or tx.thread.owner != owner:
                    rest = batch.index(request) + 1
                    self._mailbox[:0] = batch[rest:]
                    del batch[rest:]
        return notes

    def _retry(self, batch: list[Request], *, keep_failed: bool = False) -> None:
        """Puts requests back, to be decided on a fresh fold."""
        again = [request for request in batch if not (keep_failed and request.error)]
        batch[:] = [request for request in batch if keep_failed and request.error]
        for request in again:
            request.value = request.error = None
        self._mailbox[:0] = again

    def _blame(self, batch: list[Request], error: Exception) -> None:
        """One command caused this error. If the commit had several, each is tried alone."""
        if len(batch) == 1:
            raise error
        for request in batch:
            request.alone = True
        self._retry(batch)

    def _transact(
        self, store: EventStore, tx: Tx, listed: Listed, notes: int, batch: list[Request]
    ) -> tuple[Refusal | None, Tx, int]:
        """Commits together with the rows of the last request's `Work`. Gives the decision that counted."""
        last, written = batch[-1], None

        def finish() -> Append:
            last.value = last.value.finish(tx, written)
            return append_of(
                self._folded, Batch(tx.now, tx.events, tx.thread.request), store.envelope, listed
            )

        def write(connection: Any) -> Append:
            nonlocal written
            written = last.value.write(connection)
            return finish()

        def again() -> Append | None:
            """Another writer got in first. If the commands still come to this work, its rows are kept."""
            nonlocal tx, listed, notes
            refused = tx.thread.position - 1
            self._load()
            if self.phase is not OWNING or self.thread.position == refused:
                return None
            for request in batch:
                request.value = request.error = None
            tx, listed = self._begin()
            taken = self._decide(tx, batch, OWNING)
            if taken is None or type(last.value) is not Work:
                return None
            notes = taken
            if self.deferred:
                self.deferred.take(tx)
            return finish()

        return transact(store, write, again), tx, notes

    def _break(self, batch: list[Request], error: BaseException) -> None:
        """A fenced commit may or may not be stored, so no other may follow it."""
        deferred, self.deferred = self.deferred, None
        if deferred or _has_fenced(batch):
            stopped = LogError(f"a commit to thread {self.thread.id} was interrupted, so this call stops")
            self._lost = error if isinstance(error, LogError) else stopped

    def _refused(
        self, position: int, refusal: Refusal, batch: list[Request], inline: bool
    ) -> Iterator[Future]:
        thread_id = self.thread.id
        if refusal is Refusal.CLAIMED:
            yield from _io(inline, self._load)  # tasks go on, and must not see the refused intent
            return self._blame(
                batch, KeyClaimed(f"another thread holds a key that thread {thread_id} claims")
            )
        self._refusals = self._refusals + 1 if position == self._refused_at else 0
        self._refused_at = position
        if self._refusals < _MOST_REFUSALS:
            return self._retry(batch)
        # Appends are refused, yet loading shows nothing new.
        if self._tx is not None:
            raise ThreadBusy(
                f"thread {thread_id} was already started or signalled in this transaction; commit it first"
            )
        raise LogDamaged(f"thread {thread_id} has lost the commits after {position}. Run: foldline verify")

    def _load(self) -> None:
        store, known = self._store, self._folded if self.phase is BEHIND else None
        folded = self._folded = store.load(self.thread.id, known) if store else self._folded
        self.may_own = folded.thread.owner == self._owner
        self.phase = MOVES[self.phase]["owned" if self.may_own else "loaded"]
        if self.phase is CLOSED:
            self._lost = self._lost or _lost(folded.thread)
        else:
            if self.deferred:
                self.deferred.fold_into(folded.thread)
            self.thread, self.stored_signals = folded.thread, folded.thread.signals


def _io(inline: bool, function: Callable[..., T], *args: Any) -> Generator[Future, None, T]:
    if inline:
        return function(*args)
    yield (future := in_background(function, *args))
    result: T = future.result()
    return result


def _has_fenced(batch: list[Request]) -> bool:
    return batch[0].fenced or any(request.fenced for request in batch)


def _lost(thread: Thread) -> FoldlineError:
    if not thread.scopes:
        return ThreadErased(f"thread {thread.id} was erased while it ran")
    return ThreadBusy(f"thread {thread.id} was taken over while this call ran it, so this call stops")


def commit(session: Session, rule: Callable[Concatenate[Tx, P], T], *args: P.args, **_: P.kwargs) -> T:
    """One command that needs no ownership. It blocks."""
    request = session.send(rule, args, False, True)
    block_on(request)
    result: T = request.result()
    return result


def edit(
    store: EventStore, thread_id: str, rule: Callable[Concatenate[Tx, P], T], *args: P.args, **_: P.kwargs
) -> T:
    """One command in a session of its own."""
    session = Session(store, thread_id)
    try:
        return commit(session, rule, *args, **_)
    finally:
        session.close()
