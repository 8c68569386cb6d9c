"""Sending a signal from outside a run."""

from collections.abc import Callable
from typing import Any

from msgspec import msgpack

from foldline._inputs.signatures import signed
from foldline.kernel.decide import no_thread, signals
from foldline.kernel.driver import CURRENT
from foldline.kernel.errors import LimitExceeded, StateConflict
from foldline.kernel.log import EventStore, Session, commit, edit_shared
from foldline.kernel.model import Tx, checked_id, checked_thread_id, signal_label
from foldline.kernel.model import events as e
from foldline.kernel.values import freeze

MAX_SIGNAL = 2**20
"""Stored bytes of a signal's value."""


def send(
    store: EventStore,
    thread_id: str,
    name: str,
    value: Any,
    id: Any,
    actor: Any,
    within: object,
    create: bool,
) -> bool:
    """False if the thread has had a signal with this id."""
    thread_id, decide = checked_thread_id(thread_id), signal_rule(store, name, value, id, actor, create)
    if within is None and CURRENT.get() is None:  # a node's transaction may be holding the shared session
        return edit_shared(store, thread_id, decide)
    session = Session(store, thread_id, tx=within)
    try:
        return commit(session, decide)
    finally:
        session.close()


def signal_rule(
    store: EventStore, name: str, value: Any, id: Any, actor: Any, create: bool, wait: str | None = None
) -> Callable[[Tx], bool]:
    """With `wait`, the id of a `receive` that the sender saw, it is refused once that has its signal."""
    name = checked_id(name, "name of a signal")
    id = None if id is None else checked_id(id, "signal's id")
    event = e.Signalled(name, freeze(value), id, signed(actor, None)[0])
    if (size := len(msgpack.encode(event.value))) > MAX_SIGNAL:
        raise LimitExceeded(
            f"a signal's value takes at most {MAX_SIGNAL:,} bytes; that of {name} has {size:,}"
        )

    checked: set[tuple[str, int]] = set()  # a retry asks the index again only if a signal has come since

    def is_repeat(tx: Tx) -> bool:
        """The index is read after the fold. If another sender commits in between, this commit is refused."""
        thread = tx.thread
        if id is None or not thread.signals:
            return False
        if any(signal.id == id for signal in thread.inbox.values()):  # it may not be in the index yet
            return True
        if (thread.seed, thread.signals) not in checked:
            if store.with_retry(store.backend.labelled, signal_label(thread.id, id)):
                return True
            checked.add((thread.seed, thread.signals))
        return False

    def decide(tx: Tx) -> bool:
        thread = tx.thread
        if not (create or thread.scopes or thread.inbox or thread.erased):
            raise no_thread(thread.id)
        if is_repeat(tx):
            return False
        if wait is not None:
            waiting = thread.questions.get(wait)
            if waiting is None or any(signal.fits(waiting.asked) for signal in thread.inbox.values()):
                raise StateConflict(f"thread {thread.id} no longer waits for this signal")
        signals.send(tx, event)
        return True

    return decide
