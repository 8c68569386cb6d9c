"""Commands that share round trips: one for each of many threads, or many callers' for one thread."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from foldline.kernel.concurrency.executor import block_on
from foldline.kernel.errors import FoldlineError
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.mailbox import Request, Rule
from foldline.kernel.log.phases import OWNING, OWNING_STALE
from foldline.kernel.log.session import Session, commit, edit
from foldline.kernel.model.fold import Tx

_AT_ONCE = 128


def edit_each(
    store: EventStore, rule: Rule, arguments: Mapping[str, tuple[Any, ...]], *, likely_new: bool = False
) -> dict[str, Request]:
    """Commits the rule on each of these threads. One that fails leaves its error in its request."""
    requests, ids = dict[str, Request](), [*arguments]
    for first in range(0, len(ids), _AT_ONCE):
        sessions = {id: Session(store, id, likely_new=likely_new) for id in ids[first : first + _AT_ONCE]}
        for id, session in sessions.items():
            requests[id] = session.send(rule, arguments[id], False, len(sessions) == 1)
        for id, session in sessions.items():
            block_on(requests[id])
            session.close()
    return requests


_shared: dict[tuple[EventStore, str, str], tuple[Session, int]] = {}  # with the number of its callers
_lock = threading.Lock()


_offered: WeakValueDictionary[tuple[EventStore, str, str], Session] = WeakValueDictionary()


def offer(store: EventStore, session: Session) -> None:
    """Lets this process's `edit_shared` commit through the thread's owner, whose commits it would refuse.

    The owner's nodes then see others' events before they are durable.
    """
    _offered[store, store.leases.process, session.thread.id] = session


def edit_shared(store: EventStore, thread_id: str, rule: Rule, *args: Any) -> bool:
    """As `edit`, but callers who come together share a fold and a commit. Says if the rule emitted anything.

    A shared fold may be behind the log, which only a commit would show. So a rule that emits nothing on
    it, or raises, is asked again in a session of its own.
    """

    def emits(tx: Tx) -> bool:
        before = len(tx.events)
        rule(tx, *args)
        return len(tx.events) > before

    def surely_emits(tx: Tx) -> bool:
        with suppress(FoldlineError):
            return emits(tx)
        return False

    key = store, store.leases.process, thread_id
    if (owner := _offered.get(key)) and owner.phase in (OWNING, OWNING_STALE):
        return commit(owner, surely_emits) or edit(store, thread_id, emits)
    with _lock:
        session, callers = _shared.get(key) or (Session(store, thread_id, contended=True), 0)
        _shared[key] = session, callers + 1
    try:
        done = commit(session, surely_emits)
    finally:
        with _lock:
            if callers := _shared.pop(key)[1] - 1:
                _shared[key] = session, callers
            else:
                session.close()
    return done or edit(store, thread_id, emits)
