"""Checks and remakes the snapshots that a thread keeps for its past checkpoints."""

from collections import deque
from collections.abc import Iterator
from hashlib import sha256

import msgspec

from foldline.kernel.log import EventStore, Folded, earlier_snapshots
from foldline.kernel.model import Thread

Records = dict[bytes, bytes | None]

_BYTES_AT_ONCE = 2**22


def deletions(event_store: EventStore, thread_id: str) -> Records:
    return {key: None for key, _ in event_store.records(earlier_snapshots.prefix_of(thread_id))}


def digest_of(thread: Thread) -> bytes:
    return sha256(msgspec.msgpack.encode(thread)).digest()


def digests(event_store: EventStore, thread_id: str) -> dict[int, bytes]:
    """By position. One that cannot be read is left out, since nothing uses it."""
    records = event_store.records(earlier_snapshots.prefix_of(thread_id))
    threads = (earlier_snapshots.restore(event_store.envelope, thread_id, record) for _, record in records)
    return {thread.position: digest_of(thread) for thread in threads if thread}


def remade(event_store: EventStore, thread_id: str) -> Iterator[Records]:
    """Changes that replace them all, in parts of bounded size."""
    folded, envelope = Folded(Thread(thread_id)), event_store.envelope
    changes, size = deletions(event_store, thread_id), 0
    for commit in event_store.commits(thread_id):
        deque(envelope.replay(folded.thread, [commit]), 0)
        if folded.add_commit(len(commit.body)):
            _, kept = earlier_snapshots.take(folded, envelope)
            changes, size = changes | kept, size + len(kept) * folded.snapshot_size
        if size > _BYTES_AT_ONCE:
            yield changes
            changes, size = {}, 0
    if changes:
        yield changes
