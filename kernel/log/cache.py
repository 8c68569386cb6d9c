"""Threads that this process has lately folded, so that the next call on one need not load it."""

import threading

from msgspec import Struct

from foldline.kernel.log.commits import Envelope
from foldline.kernel.log.search import Indexed
from foldline.kernel.model.thread import Thread
from foldline.kernel.structs import often_changed

SNAPSHOT_AFTER = 4096
"""Bytes of commits, below which no snapshot is worth taking."""

_LARGE_COMMIT = 2**16
_MAX_THREADS, _MAX_BYTES = 128, 32 * 2**20


@often_changed
class Folded(Struct, gc=False):
    """A thread with the stored sizes that decide on its next snapshot."""

    thread: Thread
    snapshot_size: int = 0
    tail_size: int = 0  # of the commits since the snapshot
    largest: int = 0  # among them
    snapshot_checkpoints: int = 0  # how many the thread had at the snapshot
    indexed: Indexed | None = None  # what the search index has of the thread, once that was needed

    @property
    def size(self) -> int:
        """The stored bytes that a load would read."""
        return self.snapshot_size + self.tail_size

    def add_commit(self, size: int) -> bool:
        """Counts a commit of this size, and says whether a snapshot is due.

        Snapshots wait for as many bytes as they take, so the work is linear. A large commit opens as
        quickly as a snapshot of it would, so it is not stored again at once.
        """
        self.tail_size += size
        if self.tail_size <= SNAPSHOT_AFTER:
            return False
        if size > self.largest:
            self.largest = size
        spared = 2 * self.largest if self.largest > _LARGE_COMMIT else 0
        return self.tail_size > self.snapshot_size + spared

    def snapshot(self, envelope: Envelope) -> bytes | None:
        snapshot = envelope.snapshot(self.thread)
        self.snapshot_size = len(snapshot) if snapshot else 2 * self.tail_size
        self.tail_size = self.largest = 0
        self.snapshot_checkpoints = self.thread.checkpoints
        return snapshot


class FoldCache:
    """An entry may be out of date. The head's hash tells, at the next append or look."""

    def __init__(self) -> None:
        self._entries: dict[str, Folded] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def take(self, thread_id: str) -> Folded | None:
        """Removes the entry, since the taker will change it."""
        with self._lock:
            if (folded := self._entries.pop(thread_id, None)) is not None:
                self._bytes -= folded.size
        return folded

    def keep(self, folded: Folded) -> None:
        entries = self._entries
        with self._lock:
            dropped = entries.pop(folded.thread.id, None)
            entries[folded.thread.id] = folded
            self._bytes += folded.size
            while dropped or len(entries) > _MAX_THREADS or self._bytes > _MAX_BYTES:
                dropped = dropped or entries.pop(next(iter(entries)))
                self._bytes -= dropped.size
                dropped = None
