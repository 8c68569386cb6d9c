"""Load, decide, append: the one route by which anything is written to a thread."""

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Concatenate, ParamSpec, TypeVar

from msgspec.structs import replace

from foldline.kernel.concurrency.clock import Clock
from foldline.kernel.concurrency.executor import block_on, in_background
from foldline.kernel.concurrency.future import Future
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
from foldline.kernel.log.mailbox import Mailbox, Request, Rule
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
)
from foldline.kernel.log.port import Append, Refusal
from foldline.kernel.log.queues import key_in_queue
from foldline.kernel.log.readonly import refuse_in_replay
from foldline.kernel.log.transactions import RolledBack, Work, transact
from foldline.kernel.model.fold import Tx, close_commit
from foldline.kernel.model.thread import Thread
from foldline.kernel.values.form import encode

P = ParamSpec("P")
T = TypeVar("T")

_MOST_REFUSALS = 10
_MAX_SHARED_BYTES = 2**20  # a commit that holds this much takes no further command
_SLOW_LOAD = 2**15  # stored bytes of a thread that takes longer to load than a round trip takes
_LARGEST_ON_A_LOOP = 2**20  # stored bytes of a thread whose commits an event loop may encode


class KeyClaimed(FoldlineError):
    """Another thread holds a business key that the commit claims."""


class Session(Mailbox):
    """A thread's fold, and the commands for it. `phases.py` has its state machine.

    Events are folded before they are stored, so `thread` may be ahead of the log; a result never is.
    Once an owner has lost or released the thread, `thread` no longer changes.
    """

    records: Mapping[bytes, bytes] = MappingProxyType({})  # to write in the application's transaction too
    _refused_at = _refusals = -1
    _listed: Listed  # these two are of the commit in flight
    _notes_taken: int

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
        Mailbox.__init__(self, store is not None and store.backend.blocking)
        self._store, self._owner, self._tx = store, owner, tx
        self._lost: FoldlineError | None = None  # why no fenced command can be committed any more
        self.may_own = self._outdated = False  # `may_own`: the log may name this session's owner
        self.deferred: Deferred | None = None
        self.transaction: Callable[[Thread, int], Tx] = Tx
        self._notes: list[tuple[Rule, tuple[Any, ...]]] = []
        if store is None:
            self.clock, self.phase, guess = Clock(), CURRENT, None
        else:
            refuse_in_replay(thread_id)
            self.clock = store.clock
            guess = None if tx is None else store.uncommitted.pop((id(tx), thread_id), None)
            guess = guess or store.cache.take(thread_id)
            self.phase = GUESSED if guess or likely_new else STALE
            if contended and guess and guess.size > _SLOW_LOAD:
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

    def note(self, rule: Rule, *args: Any) -> None:
        """Queues a command that needs no commit of its own: it goes first in the owner's next one."""
        self._notes.append((rule, args))

    def noted(self, rule: Rule) -> list[tuple[Any, ...]]:
        """The arguments of this rule's notes that are not yet stored."""
        return [args for noted, args in self._notes[:] if noted is rule]

    def forget(self) -> None:
        """The next commit is decided on the thread as the log has it then."""
        self._outdated = True

    def close(self) -> None:
        phase, self.phase = self.phase, CLOSED  # so a commit that begins later loads a fold of its own
        cacheable = phase in CACHEABLE and not self._in_flight
        if cacheable and (store := self._store) and not (self.deferred and self.deferred.events):
            if self._tx is None:
                store.cache.keep(self._folded)
            else:
                store.keep_uncommitted(self._tx, self._folded)

    def _commit(self, batch: list[Request], inline: bool) -> Iterator[Future] | None:
        if self._outdated:
            self.phase, self._outdated = MOVES[self.phase]["decide"], False
        if not inline and (self.phase in NEEDS_LOAD or self._folded.size > _LARGEST_ON_A_LOOP):
            return _in_background(self._commit, batch, True)
        if self.phase in NEEDS_LOAD:
            if self._lost and all(request.fenced for request in batch):
                raise self._lost
            self._load()
        before, store = self.phase, self._store
        tx = self._decide(batch)
        if tx is None or (before is GUESSED and not tx.events):
            self._retry(batch, keep_failed=before is not GUESSED)
        elif not tx.events:
            self.phase = CLOSED if self.phase is CLOSED else before
        elif store is None:
            close_commit(tx.thread, tx.thread.position + 1, b"", tx.now)
            self._advance(tx)
        elif self.deferred and before is OWNING and self.deferred.take(tx):
            self._advance(tx)
        else:
            self.may_own = self.may_own or tx.thread.owner == self._owner
            try:
                has_work = type(batch[-1].value) is Work
                append = None if has_work else append_of(self._folded, tx, store.envelope, self._listed)
            except Exception as error:
                self._isolate_failure(batch, error)
                return None
            if not inline and self._tx is None:
                return self._append_later(store, tx, batch, append)
            self._append(store, tx, batch, append)
        return None

    def _decide(self, batch: list[Request]) -> Tx | None:
        """Runs the rules, so the fold is then ahead of the log. None if it must be loaded again."""
        folded, phase, store = self._folded, self.phase, self._store
        thread, owning = folded.thread, phase is OWNING and self._lost is None
        if thread.search:
            self._note_indexed()
        self.phase = MOVES[self.phase]["decide"]
        tx, owner, size = self.transaction(thread, self.clock.now()), thread.owner, 0
        queued = None if thread.queued_at is None else key_in_queue(thread)
        self._listed, self._notes_taken = (thread.status, owner, thread.graph, queued), 0
        if self._notes and owning and _has_fenced(batch):
            self._notes_taken = len(notes := self._notes[:])
            for rule, args in notes:
                rule(tx, *args)
        for request in batch:
            start = len(tx.events)
            try:
                if request.fenced and not owning:
                    raise self._lost or _lost(thread)
                request.value = request.rule(tx, *request.args)
            except (Exception, GraphBubbleUp) as error:
                request.error = error
                if len(tx.events) > start or phase is GUESSED:
                    return None
            if request is not batch[-1]:
                size += len(encode(tx.events[start:])) if store else 0
                last = request.alone or type(request.value) is Work
                if last or size > _MAX_SHARED_BYTES or thread.owner != owner:
                    self._cut_after(batch, request)
        return tx

    def _note_indexed(self) -> None:
        """What the search index has of the thread, before the fold gets ahead of the log."""
        if self._store and not self._folded.indexed and self._folded.thread.search:
            self._folded.indexed = search.indexed(self._folded.thread, self._store.envelope.index_secret)

    def _append(
        self,
        store: EventStore,
        tx: Tx,
        batch: list[Request],
        append: Append | None,
        sent: Future | None = None,
    ) -> None:
        """Blocks. If the events are not stored, each request has its error or is back in the mailbox.

        Without `append`, the last request has `Work`. `sent` is the outcome of a write that was queued.
        """
        try:
            if append is None:
                tx, refusal = self._transact(store, tx, batch)
            elif self._tx is not None:
                append = replace(append, records={**append.records, **self.records})
                refusal = store.backend.append_within(self._tx, append)
            else:
                try:
                    refusal = store.writer.write(append) if sent is None else sent.result()
                except LogUnavailable:
                    refusal = store.append_again(append)
        except RolledBack as rollback:
            self._load()  # tasks go on, and must not see its intent
            batch[-1].error = rollback
            self._retry(batch, keep_failed=True)
            return
        except BaseException as error:
            self._stop_committing(batch, error)
            raise
        if refusal is not None:
            self._refused(tx.thread.position - 1, refusal, batch)
            return
        if self.deferred:
            self.deferred.events = []
        if store.probes or store.on_end:
            store.announce(tx)
        self._advance(tx)

    def _append_later(
        self, store: EventStore, tx: Tx, batch: list[Request], append: Append | None
    ) -> Iterator[Future]:
        """As `_append`, without blocking. A write that succeeds needs no thread but the writer's."""
        sent = None
        if append is not None:
            try:
                yield (sent := store.writer.queue(append))
            except BaseException as error:
                self._stop_committing(batch, error)
                raise
        if sent and sent.value is None and sent.error is None:
            self._append(store, tx, batch, append, sent)
        else:
            yield from _in_background(self._append, store, tx, batch, append, sent)

    def _advance(self, tx: Tx) -> None:
        """The transaction's events are stored, or need not be yet."""
        self.may_own = tx.thread.owner == self._owner
        self.phase = MOVES[self.phase]["owned" if self.may_own else "stored"]
        self.stored_signals = tx.thread.signals
        if self._notes_taken:
            del self._notes[: self._notes_taken]

    def _transact(self, store: EventStore, tx: Tx, batch: list[Request]) -> tuple[Tx, Refusal | None]:
        """Commits together with the rows of the last request's `Work`. The rules may have to run again."""
        last, written = batch[-1], None

        def finish() -> Append:
            last.value = last.value.finish(tx, written)
            return append_of(self._folded, tx, store.envelope, self._listed)

        def write(connection: Any) -> Append:
            nonlocal written
            written = last.value.write(connection)
            return finish()

        def again() -> Append | None:
            """Another writer got in first. If the commands still come to this work, its rows are kept."""
            nonlocal tx
            refused = tx.thread.position - 1
            self._load()
            if self.phase is not OWNING or self.thread.position == refused:
                return None
            for request in batch:
                request.value = request.error = None
            if (new := self._decide(batch)) is None or type(last.value) is not Work:
                return None
            tx = new
            if self.deferred:
                self.deferred.take(tx)
            return finish()

        refusal = transact(store, write, again)
        return tx, refusal

    def _stop_committing(self, batch: list[Request], error: BaseException) -> None:
        """A fenced commit may or may not be stored, so no other may follow it."""
        deferred, self.deferred = self.deferred, None
        if deferred or _has_fenced(batch):
            stopped = LogError(f"a commit to thread {self.thread.id} was interrupted, so this call stops")
            self._lost = error if isinstance(error, LogError) else stopped

    def _refused(self, position: int, refusal: Refusal, batch: list[Request]) -> None:
        thread_id = self.thread.id
        if refusal is Refusal.CLAIMED:
            self._load()  # tasks go on, and must not see the refused intent
            return self._isolate_failure(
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
        if store := self._store:
            self._folded = (
                store.catch_up(self._folded) if self.phase is BEHIND else store.load(self.thread.id)
            )
        folded = self._folded
        self.may_own = folded.thread.owner == self._owner
        self.phase = MOVES[self.phase]["owned" if self.may_own else "loaded"]
        if self.phase is CLOSED:
            self._lost = self._lost or _lost(folded.thread)
        else:
            if self.deferred:
                self._note_indexed()
                self.deferred.fold_into(folded.thread)
            self.thread, self.stored_signals = folded.thread, folded.thread.signals


def _in_background(function: Callable[..., object], *args: Any) -> Iterator[Future]:
    yield (future := in_background(function, *args))
    future.result()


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
    session = Session(store, thread_id, contended=True)
    try:
        return commit(session, rule, *args, **_)
    finally:
        session.close()
