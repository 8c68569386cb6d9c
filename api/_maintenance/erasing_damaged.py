"""Erasing a thread whose commits cannot be folded."""

from contextlib import suppress

from foldline._maintenance import earlier_snapshots
from foldline._search.indexing import stored_records
from foldline.kernel.errors import LogDamaged
from foldline.kernel.log import Append, EventStore, Head, chained, head_of
from foldline.kernel.model import Thread, Tx, close_commit, key_label, request_label
from foldline.kernel.model import events as e


def erase_damaged(
    event_store: EventStore, thread_id: str, actor: str | None, comment: str | None
) -> list[str]:
    """Appends a tombstone that lists the claims in the commits that can be read, and gives those.

    A claim from an unreadable commit stays in the index, so its call is still never repeated.
    """
    while head := event_store.head(thread_id):
        claims, requests = _readable_ids(event_store, thread_id)
        append = _tombstone(event_store, head, e.Erased(head.hash, claims, False, actor, comment, requests))
        event_store.cache.take(thread_id)  # this process must not keep an earlier fold
        if event_store.with_retry(event_store.writer.write, append) is None:
            return claims
    raise LogDamaged(f"thread {thread_id} has lost its head, so no tombstone can follow it. Restore the log")


def _readable_ids(event_store: EventStore, thread_id: str) -> tuple[list[str], list[str]]:
    keys, requests = set[str](), set[str]()
    for commit in event_store.commits(thread_id):
        with suppress(LogDamaged):
            batch = event_store.envelope.decode(commit)
            if batch.request is not None:
                requests.add(request_label(batch.request))
            for event in batch.events:
                if isinstance(event, e.EffectEvent):
                    keys.add(key_label(event.key))
                elif isinstance(event, e.Erased):
                    keys.update(event.keys)
                    requests.update(event.requests)
    held = (key for key in keys if event_store.with_retry(event_store.backend.claimant, key) == thread_id)
    return sorted(held), sorted(requests)


def _tombstone(event_store: EventStore, head: Head, event: e.Erased) -> Append:
    thread, now = Thread(head.thread_id), event_store.clock.now()
    body = event_store.envelope.encode(e.Batch(now, [event], None))
    Tx(thread, now).emit(event)
    close_commit(thread, head.position + 1, chained(head.hash, body), now)
    records = stored_records(event_store, thread.id) | earlier_snapshots.deletions(event_store, thread.id)
    return Append(head.position, head_of(thread), body, labels=event.requests, erase=True, records=records)
