"""The outbox of a thread: its end, for its parent, and its cancel, for its children.

The outbox is part of the thread's fold, and makes the thread due for a worker. Whoever filled it relays
it at once, and a worker does if that process dies. It needs no user code.
"""

from contextlib import suppress

from foldline.kernel.decide import children, runs
from foldline.kernel.driver.commands import evict_if_dead
from foldline.kernel.errors import StateConflict
from foldline.kernel.log.batching import edit_each, edit_shared
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.session import edit
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.thread import Parent, Thread

Outbox = tuple[Parent | None, dict[str, tuple[str, bool]]]


def outbox_of(thread: Thread) -> Outbox | None:
    return (thread.parent, thread.to_cancel.copy()) if thread.has_outbox else None


def relay(store: EventStore, thread_id: str, outbox: Outbox | None = None) -> None:
    """Delivers the thread's outbox, and then those of the children that this has cancelled.

    A caller that has just committed to the thread gives its `outbox`, which spares a read.
    """

    def cancel(tx: Tx, parent: str, token: str, compensate: bool) -> bool:
        children.prevent_start(tx, token)
        if children.is_child(tx.thread, token) and tx.thread.run == 1:  # a later run is not the parent's
            evict_if_dead(tx, store)
            with suppress(StateConflict):  # it has been cancelled in another way
                runs.cancel(tx, None, f"its parent {parent} was cancelled", compensate)
        return children.is_child(tx.thread, token)

    pending = [(thread_id, outbox)]
    while pending:
        id, outbox = pending.pop()
        parent, cancels = outbox or store.look(id, outbox_of) or (None, {})
        if parent and (end := parent.unreported):
            edit_shared(store, parent.link.thread, children.take_end, id, parent.link.token, end)
            edit(store, id, children.confirm_report, end)
        if cancels:
            requests = edit_each(store, cancel, {child: (id, *how) for child, how in cancels.items()})
            pending += [(child, None) for child, request in requests.items() if request.result()]
            edit(store, id, children.confirm_cancels, cancels)
