"""Finding work in the indexes: threads that are due, and threads whose owner is dead."""

from collections.abc import Iterator

from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.port import Append, Head
from foldline.kernel.log.queues import queue_records


def orphans(event_store: EventStore, graph: str) -> Iterator[Head]:
    """It reads the threads that are being run, and one lease for each process that runs them."""
    leases, alive = event_store.leases, dict[str, bool]()
    for status in ("running", "compensating"):
        for head in event_store.heads(status, graph=graph):
            if head.owner is not None:
                holder = head.owner if leases.is_local(head.owner) else head.owner.partition(".")[0]
                if holder not in alive:
                    alive[holder] = leases.is_alive(head.owner)
                if not alive[holder]:
                    yield head


def needs_a_turn(event_store: EventStore, head: Head) -> bool:
    if head.owner is not None:
        return not event_store.leases.is_alive(head.owner)
    return head.wake_at is not None and head.wake_at <= event_store.clock.now()


def repair_queue_record(event_store: EventStore, thread_id: str, key: bytes) -> None:
    """Makes the record at this key agree with its thread, unless the thread moves meanwhile."""
    head, thread = event_store.head(thread_id), event_store.load(thread_id).thread
    records = queue_records(thread, event_store.envelope, key)
    if head is None:
        event_store.with_retry(event_store.backend.put_records, records)
    elif head.hash == thread.hash:
        append = Append(head.position, head, None, expected_hash=head.hash, records=records)
        event_store.with_retry(event_store.writer.write, append)
