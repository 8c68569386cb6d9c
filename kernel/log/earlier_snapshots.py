"""Some of a thread's snapshots are kept as records, so that a past checkpoint is folded from nearby.

    xp <hash of the thread's id> <number, counting down>    padding, 01, and the snapshot

Snapshot n precedes checkpoint `n * SPACING`, so an erasure can name every key without a read.
"""

from hashlib import blake2b
from typing import Final

from foldline.kernel.log.cache import Folded
from foldline.kernel.log.commits import Envelope
from foldline.kernel.log.search import HASH_BYTES, INDEX
from foldline.kernel.model.thread import Thread

SPACING: Final = 16  # checkpoints
_RATIO: Final = 8  # commits take at least this many times the bytes of the snapshots kept among them


def prefix_of(thread_id: str) -> bytes:
    return INDEX + b"p" + blake2b(thread_id.encode(), digest_size=HASH_BYTES).digest()


def key_at(prefix: bytes, checkpoint: int) -> bytes:
    """The key of the first snapshot number past the checkpoint. Earlier ones follow it, nearest first."""
    return prefix + (2**40 - 1 - (checkpoint // SPACING + 1)).to_bytes(5)


def take(folded: Folded, envelope: Envelope) -> tuple[bytes | None, dict[bytes, bytes | None]]:
    """The thread's next snapshot, and its record if it is to be kept."""
    thread, before, tail_size = folded.thread, folded.snapshot_checkpoints, folded.tail_size
    if (snapshot := folded.snapshot(envelope)) is None:
        return None, {}
    needed = _RATIO * (envelope.padding + len(snapshot)) * (thread.checkpoints - before) // tail_size
    stride = max(1 << needed.bit_length(), SPACING)  # a power of two, so that all writers agree on it
    if thread.checkpoints // stride == before // stride:
        return snapshot, {}
    key = key_at(prefix_of(thread.id), thread.checkpoints)
    return snapshot, {key: bytes(envelope.padding) + b"\1" + snapshot}


def restore(envelope: Envelope, thread_id: str, record: bytes) -> Thread | None:
    return envelope.restore(thread_id, record.partition(b"\1")[2])


def deletions(thread_id: str, checkpoints: int) -> dict[bytes, bytes | None]:
    """Of all that a thread with so many checkpoints may have."""
    prefix = prefix_of(thread_id)
    return {key_at(prefix, n): None for n in range(SPACING, checkpoints + 1, SPACING)}
