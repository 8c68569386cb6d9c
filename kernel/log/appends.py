"""From the events of a transaction to what the backend stores: a body, a head, indexes and a snapshot."""

from foldline.kernel.log import earlier_snapshots, search
from foldline.kernel.log.cache import Folded
from foldline.kernel.log.commits import Envelope, chained, origin
from foldline.kernel.log.listing import head_of
from foldline.kernel.log.port import NO_RECORDS, Append
from foldline.kernel.log.queues import queue_records
from foldline.kernel.model.events import Batch, Erased
from foldline.kernel.model.fold import Tx, close_commit
from foldline.kernel.model.index import index_changes

Listed = tuple[str, str | None, str, bytes | None]
"""A thread's status, owner, graph and key in the index of queues, before a commit."""


def append_of(folded: Folded, tx: Tx, envelope: Envelope, listed: Listed) -> Append:
    """Closes the commit in the fold."""
    thread, events = folded.thread, tx.events
    body = envelope.encode(Batch(tx.now, events, thread.request))
    expected, previous = thread.position, thread.hash or None
    close_commit(thread, expected + 1, chained(previous or origin(thread.id), body), tx.now)
    status, owner, graph, queued = listed
    reindex = not owner or owner != thread.owner or status != thread.status or graph != thread.graph
    labels, claims, releases = index_changes(thread, events)
    if erase := type(events[0]) is Erased:
        folded.snapshot_size = folded.tail_size = folded.largest = folded.snapshot_checkpoints = 0
    records = earlier_snapshots.deletions(thread.id, events[0].checkpoints) if erase else NO_RECORDS
    if thread.search or folded.indexed:
        before, folded.indexed = folded.indexed, search.indexed(thread, envelope.index_secret, folded.indexed)
        records = {**records, **search.changes(before.row if before else None, folded.indexed.row)}
    if queued or thread.queued_at is not None:
        records, reindex = {**records, **queue_records(thread, envelope, queued)}, True
    snapshot = None
    if folded.add_commit(len(body)):
        snapshot, kept = earlier_snapshots.take(folded, envelope)
        records = {**records, **kept}
    return Append(
        expected, head_of(thread), body, reindex, labels, claims, releases, snapshot, erase, previous, records
    )
