"""From the events of a transaction to what the backend stores: a body, a head, indexes and a snapshot."""

from msgspec.structs import replace

from foldline.kernel.log import search
from foldline.kernel.log.cache import Folded
from foldline.kernel.log.commits import Envelope, chained, origin
from foldline.kernel.log.listing import head_of
from foldline.kernel.log.port import Append
from foldline.kernel.log.queues import queue_records
from foldline.kernel.model.events import Batch, Erased
from foldline.kernel.model.fold import Tx, close_commit
from foldline.kernel.model.index import index_changes, is_indexed

SNAPSHOT_AFTER = 4096
"""Bytes of commits, below which no snapshot is worth taking."""

Listed = tuple[str, str | None, str, bytes | None]
"""A thread's status, owner, graph and key in the index of queues, before a commit."""


def append_of(folded: Folded, tx: Tx, envelope: Envelope, listed: Listed) -> Append:
    """Closes the commit in the fold."""
    thread, events = folded.thread, tx.events
    body = envelope.encode(Batch(tx.now, events, thread.request))
    expected, previous = thread.position, thread.hash
    close_commit(thread, expected + 1, chained(previous or origin(thread.id), body), tx.now)
    reindex = not thread.owner or listed != (thread.status, thread.owner, thread.graph, None)
    append = Append(expected, head_of(thread), body, reindex, (), (), (), None, False, previous or None)
    if is_indexed(events):
        labels, claims, releases = index_changes(thread, events)
        erase = type(events[0]) is Erased
        append = replace(append, labels=labels, claims=claims, releases=releases, erase=erase)
        if erase:
            folded.snapshot_size = folded.tail_size = folded.largest = 0
    if thread.search or folded.indexed:
        before, folded.indexed = folded.indexed, search.indexed(thread, envelope.index_secret, folded.indexed)
        if records := search.changes(before.row if before else None, folded.indexed.row):
            append = replace(append, records={**append.records, **records})
    if listed[3] or thread.queued_at is not None:
        append = replace(append, records={**append.records, **queue_records(thread, envelope, listed[3])})
    folded.tail_size += len(body)
    if folded.tail_size > SNAPSHOT_AFTER and folded.wants_snapshot(len(body)):
        append = replace(append, snapshot=folded.snapshot(envelope))
    return append
